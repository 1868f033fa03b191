"""More than one rank writes the same checkpoint."""

from collections import defaultdict

from ddp_tutorial.checking.events import CheckpointSaved
from ddp_tutorial.checking.job import StopReason
from ddp_tutorial.checking.run import Run
from ddp_tutorial.checking.verdicts import FAULT, Finding, NotChecked, Passed, Verdict, called_from
from ddp_tutorial.instrumenting.wording import capitalize_first, display_path, format_ranks

LESSON = "04"


def check(run: Run) -> Verdict:
    writers: dict[str, dict[int, CheckpointSaved]] = defaultdict(dict)
    for rank in run.ranks:
        for save in rank.events_of(CheckpointSaved):
            if save.after_training_began:  # A file saved before training is probably a data cache.
                writers[save.path].setdefault(rank.rank, save)
    if not writers:
        return NotChecked("no checkpoint was saved")
    for path, saves in writers.items():
        if len(saves) > 1:
            # Rank 0 may also save from a line that is correct, so cite another rank's save.
            save = saves[max(saves)]
            evidence = (
                f"{capitalize_first(format_ranks(saves))} each wrote {display_path(path)}. On a "
                "shared file system, concurrent writes can corrupt the file."
                f"{called_from(save.callers)}"
            )
            nodes = {rank.group_init.node for rank in run.ranks if rank.rank in saves}
            fix = "Save only if dist.get_rank() == 0."
            if len(nodes) == len(saves):
                fix += (
                    " Testing the local rank is not enough, because every node has a local rank 0."
                )
            return Finding(FAULT, save.location, evidence, fix)
    if not run.all_ranks_succeeded and run.stop_reason is not StopReason.STEP_LIMIT:
        return NotChecked("the run ended before every rank had got past the save")
    return Passed()
