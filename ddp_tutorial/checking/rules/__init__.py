"""The rules, one per file. Each defines `check(run)` and `LESSON`, the lesson that explains it.

A false alarm is worse than a missed bug. If a correct script could have produced the same evidence,
the rule returns NotChecked.
"""

from importlib import import_module
from types import ModuleType

from ddp_tutorial.checking.rules.later_decisions import open_questions
from ddp_tutorial.checking.run import Run
from ddp_tutorial.checking.verdicts import Finding, NotChecked, Passed, Verdict

RULE_NAMES = (
    "replicas-differ",
    "same-data",
    "same-order",
    "wrong-gradient",
    "zero-gradient",
    "mismatched-collectives",
    "uneven-steps",
    "several-writers",
    "wrong-gpu",
    "bad-resume",
    "divergent-decision",
    "evaluation-count",
    "unreduced-metric",
    "same-noise",
    "wrapped-checkpoint",
    "extra-sync",
    "batchnorm",
    "differs-from-one-process",
    "schedule",
)
# Report only the root cause. For example, ranks with uneven steps soon differ in everything.
CONSEQUENCES = {
    "uneven-steps": ("mismatched-collectives", "replicas-differ", "wrong-gradient"),
    "zero-gradient": ("wrong-gradient",),
    "replicas-differ": ("wrong-gradient",),
    "wrong-gradient": ("extra-sync",),
}
# A rule that runs the script again is skipped if one of these earlier rules has a finding.
PREREQUISITES = {
    "bad-resume": ("uneven-steps", "mismatched-collectives", "replicas-differ"),
    "differs-from-one-process": (
        *("uneven-steps", "mismatched-collectives", "zero-gradient"),
        *("replicas-differ", "wrong-gradient", "same-data"),
    ),
}


def load_rule(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name.replace('-', '_')}")


def check_all(run: Run) -> dict[str, Verdict]:
    verdicts: dict[str, Verdict] = {}
    for name in RULE_NAMES:
        causes = [
            cause for cause in PREREQUISITES.get(name, ()) if isinstance(verdicts[cause], Finding)
        ]
        if causes:
            verdicts[name] = NotChecked(f"fix {causes[0]} first")
        else:
            verdicts[name] = load_rule(name).check(run)
    for name, unchecked in open_questions(run).items():
        if isinstance(verdicts[name], Passed):
            verdicts[name] = unchecked
    for cause, consequences in CONSEQUENCES.items():
        if isinstance(verdicts[cause], Finding):
            verdicts |= dict.fromkeys(consequences, NotChecked(f"fix {cause} first"))
    return verdicts
