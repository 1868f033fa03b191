"""The model does not learn: its gradients are zero, or its weights never change."""

import numpy as np

from ddp_tutorial.checking.events import Step
from ddp_tutorial.checking.run import Run
from ddp_tutorial.checking.verdicts import FAULT, Finding, NotChecked, Passed, Verdict
from ddp_tutorial.instrumenting.wording import pluralize

LESSON = "01"


def check(run: Run) -> Verdict:
    if run.noted("sharded"):
        return NotChecked("the weights are sharded")
    if not run.steps:
        return check_without_steps(run)
    steps = [rank_step for step in run.steps for rank_step in step]
    if not all(np.isfinite(step.weights).all() for step in steps):
        return NotChecked("the weights became NaN or infinite")

    first, step_count = steps[0], pluralize(len(run.steps), "step")
    if all(step.applied_grads is not None and not step.applied_grads.any() for step in steps):
        return explain(steps, f"In {step_count}, every gradient given to the optimizer was zero")
    if any(map(weights_changed, run.steps_by_optimizer)):
        return Passed()
    if (
        len(run.steps) >= 4
        and run.all_ranks_succeeded
        and not any(any(each.learning_rates) for each in steps)
    ):
        evidence = f"The learning rate was 0 in all {step_count}, and no weight changed."
        return Finding(
            FAULT, first.location, evidence, "Step the scheduler, or raise the learning rate."
        )
    return NotChecked("there were gradients, but the run was too short to see a weight change")


def weights_changed(steps: list[tuple[Step, ...]]) -> bool:
    first, last = steps[0][0], steps[-1][0]
    later = [last.weights] if first.weights_after is None else [last.weights, first.weights_after]
    return any(not np.array_equal(first.weights, weights) for weights in later)


def explain(steps: list[Step], evidence_start: str) -> Finding:
    first = steps[0]
    if not any(any(step.reached_by_backward) for step in steps):
        fix = "Call backward() before step(), and build the optimizer from the model that you run."
        return Finding(
            FAULT,
            first.location,
            f"{evidence_start}: no backward pass reached its parameters.",
            fix,
        )
    if any(step.local_grads is not None and step.local_grads.any() for step in steps):
        fix = "Call zero_grad() before backward() or after step(), never between them."
        return Finding(
            FAULT,
            first.location,
            f"{evidence_start}: the gradients were cleared before the step.",
            fix,
        )
    fix = (
        "Print the loss. Cross-entropy over a single logit is always 0: give the model one logit "
        "per class, or use mse_loss or binary_cross_entropy_with_logits."
    )
    location = first.losses[-1].location if first.losses else first.location
    return Finding(
        FAULT, location, f"{evidence_start}: the loss does not depend on the weights.", fix
    )


def check_without_steps(run: Run) -> Verdict:
    backward = run.ranks[0].note("backward")
    has_stepped = any(rank.events_of(Step) for rank in run.ranks)
    ran_in_full = run.all_ranks_succeeded and not run.noted("truncated")
    if backward and ran_in_full and not has_stepped and run.noted("made an optimizer"):
        evidence = "The script called backward() and ran to completion, but no weight ever changed."
        return Finding(
            FAULT, backward.location, evidence, "Call optimizer.step() after backward()."
        )
    return NotChecked("no step was taken")
