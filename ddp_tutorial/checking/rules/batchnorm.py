"""BatchNorm computes its statistics from a small local batch."""

from ddp_tutorial.checking.run import Run
from ddp_tutorial.checking.verdicts import WARNING, Finding, NotChecked, Passed, Verdict
from ddp_tutorial.instrumenting.wording import pluralize

LESSON = "12"
MIN_LOCAL_BATCH_SIZE = 8
FIX = (
    "Call nn.SyncBatchNorm.convert_sync_batchnorm(model) before wrapping the model in DDP. Or "
    "raise the per-rank batch size, or use GroupNorm."
)


def check(run: Run) -> Verdict:
    forwards = [forward for first, *_ in run.steps for forward in first.forwards]
    with_batchnorm = [forward for forward in forwards if forward.batchnorm_batch_size]
    if not with_batchnorm:
        return (
            Passed() if run.noted("SyncBatchNorm") else NotChecked("no BatchNorm layer was trained")
        )
    # Use the largest batch, because a small last batch in each epoch does little harm.
    largest = max(with_batchnorm, key=lambda forward: forward.batchnorm_batch_size or 0)
    batch_size = largest.batchnorm_batch_size or 0
    if batch_size >= MIN_LOCAL_BATCH_SIZE:
        return Passed()
    evidence = (
        f"BatchNorm computes its statistics from one rank's {pluralize(batch_size, 'sample')}, "
        f"not from the global batch of {batch_size * run.world_size}."
    )
    return Finding(WARNING, largest.location, evidence, FIX)
