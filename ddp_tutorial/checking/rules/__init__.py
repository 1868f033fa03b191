"""The rules, one per file. Each defines `check(run)` and `LESSON`, the lesson that explains it.

A false alarm is worse than a missed bug. If a correct script could have produced the same evidence,
the rule returns NotChecked.
"""

from importlib import import_module
from types import ModuleType

from ddp_tutorial.checking.run import Run
from ddp_tutorial.checking.verdicts import Finding, NotChecked, Verdict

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
    "evaluation-count",
    "same-noise",
    "wrapped-checkpoint",
    "extra-sync",
    "batchnorm",
)
# Report only the root cause. For example, ranks with uneven steps soon differ in everything.
CONSEQUENCES = {
    "uneven-steps": ("mismatched-collectives", "replicas-differ", "wrong-gradient"),
    "zero-gradient": ("wrong-gradient",),
    "replicas-differ": ("wrong-gradient",),
    "wrong-gradient": ("extra-sync",),
}


def load_rule(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name.replace('-', '_')}")


def check_all(run: Run) -> dict[str, Verdict]:
    verdicts: dict[str, Verdict] = {name: load_rule(name).check(run) for name in RULE_NAMES}
    for cause, consequences in CONSEQUENCES.items():
        if isinstance(verdicts[cause], Finding):
            verdicts |= dict.fromkeys(consequences, NotChecked(f"fix {cause} first"))
    return verdicts
