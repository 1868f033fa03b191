"""A checkpoint holds the DDP wrapper's keys, so a plain model cannot load it."""

from ddp_tutorial.checking.events import CheckpointSaved
from ddp_tutorial.checking.run import Run
from ddp_tutorial.checking.verdicts import (
    WARNING,
    Finding,
    NotChecked,
    Passed,
    Verdict,
    called_from,
)
from ddp_tutorial.instrumenting.wording import display_path

LESSON = "04"


def check(run: Run) -> Verdict:
    saves = [save for rank in run.ranks for save in rank.events_of(CheckpointSaved)]
    for save in saves:
        if save.has_wrapper_keys:
            evidence = (
                f"The keys in {display_path(save.path)} start with `module.`, because they come "
                "from the DDP wrapper. An unwrapped model cannot load them."
                f"{called_from(save.callers)}"
            )
            fix = "Save the unwrapped model: ddp_model.module.state_dict()."
            return Finding(WARNING, save.location, evidence, fix)
    if any(save.has_wrapper_keys is False for save in saves):
        return Passed()
    return NotChecked(
        "no state dict was found in the saved files" if saves else "no checkpoint was saved"
    )
