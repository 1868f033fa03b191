"""A checkpoint holds the DDP wrapper's keys, so a plain model cannot load it."""

from ddp_tutorial.checking.events import Saved
from ddp_tutorial.checking.evidence import Run
from ddp_tutorial.checking.verdicts import WARNING, Finding, NotChecked, Passed, Verdict, short_name

LESSON = "04"


def judge(run: Run) -> Verdict:
    saves = [save for rank in run.ranks for save in rank.all(Saved)]
    for save in saves:
        if save.has_wrapper_keys:
            evidence = (
                f"The weights in {short_name(save.path)} are named `module.…`, after the DDP "
                "wrapper. A plain model will not load them."
            )
            fix = "Save the model inside: ddp_model.module.state_dict()."
            return Finding(WARNING, save.place, evidence, fix)
    if any(save.has_wrapper_keys is False for save in saves):
        return Passed()
    return NotChecked(
        "no state dict was seen in what was saved" if saves else "no checkpoint was saved"
    )
