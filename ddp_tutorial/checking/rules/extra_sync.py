"""The gradients are all-reduced more than once per optimizer step."""

from ddp_tutorial.checking.run import Run
from ddp_tutorial.checking.verdicts import WARNING, Finding, NotChecked, Passed, Verdict

LESSON = "11"
FIX = (
    "Run every micro-batch except the last inside `with model.no_sync():`, including its forward "
    "pass. Or add up the losses and call backward() once."
)
FIX_MANUAL_ALL_REDUCE = (
    "All-reduce the gradients once, after the step's last backward(). If you use DDP, it already "
    "does this."
)


def check(run: Run) -> Verdict:
    verdict: Verdict = NotChecked("no all-reduce of a gradient was seen")
    for steps in run.steps_by_optimizer:
        synced = [first for first, *_ in steps if first.all_reduces]
        wasteful = [step for step in synced if step.all_reduces != 1]
        if len(wasteful) > len(synced) / 2:
            step = wasteful[len(wasteful) // 2]
            evidence = f"The gradients are all-reduced {step.all_reduces} times per optimizer step."
            location = step.losses[0].location if step.losses else step.location
            is_by_ddp = step.has_ddp and len(step.losses) > 1
            return Finding(WARNING, location, evidence, FIX if is_by_ddp else FIX_MANUAL_ALL_REDUCE)
        if synced:
            verdict = Passed()
    return verdict
