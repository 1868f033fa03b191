"""The applied gradient is not the mean of the ranks' local gradients."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from ddp_tutorial.checking.events import Step
from ddp_tutorial.checking.experiments import record_run
from ddp_tutorial.checking.run import Run
from ddp_tutorial.checking.verdicts import FAULT, Finding, NotChecked, Passed, Verdict
from ddp_tutorial.instrumenting.wording import Location

LESSON = "03"
STEPS_TO_COMPARE = 4
DIRECTION_TOLERANCE = 0.02  # Allows for the error of a compressed all-reduce.
CORRECT, UNCLEAR = "correct", "unclear"
BUGS = {
    "summed": (
        "The ranks' gradients are summed, so the applied gradient is {size} times their mean.",
        "Divide the gradient by the world size after the all-reduce.",
    ),
    "by node": (
        "On {nodes} nodes, the applied gradient is {nodes} times the mean of the ranks' gradients.",
        "Divide by the world size, not by the number of GPUs per node.",
    ),
    "divided": (
        "The applied gradient is 1/{size} of the mean of the ranks' gradients: it is divided by "
        "the world size twice.",
        "Divide by the world size only once. DDP has already done so when backward() returns.",
    ),
    "loss divided": (
        "The loss is divided across the {size} ranks, and then the gradients are averaged as well.",
        "Call backward() on the local mean loss, or on local_sum * world_size / global_count.",
    ),
    "one rank's": (
        "All ranks apply the gradient of a single rank, so the other ranks' samples have no "
        "effect.",
        "All-reduce the gradients, and divide by the world size.",
    ),
}


def check(run: Run) -> Verdict:
    if run.noted("sharded") or run.noted("subgroups"):
        return NotChecked("the gradients are sharded, or averaged within subgroups")
    is_correct = []
    for steps in run.steps_by_optimizer:
        outcomes = Counter(filter(None, (classify_step(step, run.plan.nodes) for step in steps)))
        if not outcomes:
            continue
        (kind, location), count = outcomes.most_common(1)[0]
        is_consistent = count >= 0.75 * outcomes.total()
        if kind == "loss divided" and is_consistent:
            verdict = check_divided_loss(run, steps)
            if not isinstance(verdict, Passed):
                return verdict
            kind = CORRECT
        if kind in BUGS and is_consistent:
            evidence, fix = BUGS[kind]
            return Finding(
                FAULT, location, evidence.format(size=run.world_size, nodes=run.plan.nodes), fix
            )
        is_correct.append(kind == CORRECT and is_consistent)
    if not is_correct:
        return NotChecked("no optimizer step with a gradient was seen")
    if not all(is_correct):
        return NotChecked("the gradients are weighted or modified in a way that may be intended")
    return Passed()


def check_divided_loss(run: Run, steps: list[tuple[Step, ...]]) -> Verdict:
    """Tell a division by the world size from a constant of the same value, with another run."""
    size, plan = run.world_size, run.plan
    suspicion = f"the loss is scaled by 1/{size}"
    if run.noted("collective in backward"):
        return NotChecked(f"{suspicion}, which a collective in the backward pass may make up for")
    plan = replace(
        plan,
        purpose="to see whether the loss's scale follows the world size",
        nodes=1,
        nproc_per_node=4 if size == 2 else 2,
        stop_after_steps=STEPS_TO_COMPARE * len(run.steps_by_optimizer),
    )
    with record_run(plan) as other_run:
        other_size = other_run.world_size
        other_steps = [
            step
            for step in other_run.steps[: plan.stop_after_steps]
            if step[0].optimizer == steps[0][0].optimizer and all(each.losses for each in step)
        ]
    if not other_steps or other_size == size:
        return NotChecked(f"{suspicion}, and the script did not train at another world size")

    steps = [step for step in steps if all(each.losses for each in step)]
    scales = np.median([loss_scales(step) for step in steps], axis=0)
    other_scales = np.median([loss_scales(step) for step in other_steps], axis=0)
    if not any(
        is_near(scale * size, 1) and is_near(other_scale * other_size, 1)
        for scale, other_scale in zip(scales, other_scales)
    ):
        return Passed()
    # Of the lines that scale the loss, cite the one whose factor changed with the world size.
    loss, other_loss = steps[0][0].losses[-1], other_steps[0][0].losses[-1]
    changed = [
        location
        for location, factor, other in zip(loss.scaled_at, loss.factors, other_loss.factors)
        if not is_near(factor, other)
    ]
    evidence, fix = BUGS["loss divided"]
    evidence += f" In a second run on {other_size} ranks, it was divided across {other_size}."
    location = (*changed, *loss.scaled_at, loss.location)[0]
    return Finding(FAULT, location, evidence.format(size=size), fix)


def loss_scales(step: tuple[Step, ...]) -> tuple[float, float]:
    """Return the scale of the last micro-batch's loss, and the sum over the micro-batches."""
    last = np.mean([rank_step.losses[-1].scale for rank_step in step])
    total = np.mean([sum(loss.scale for loss in rank_step.losses) for rank_step in step])
    return float(last), float(total)


def is_near(value: float, target: float) -> bool:
    return math.isclose(value, target, rel_tol=0.005)


def scale_factor(gradient: np.ndarray, reference: np.ndarray) -> float | None:
    """Return r such that gradient = r * reference, or None if their directions differ."""
    ratio = float((gradient * reference).sum() / (reference * reference).sum())
    residual = np.linalg.norm(gradient - ratio * reference)
    is_parallel = residual <= DIRECTION_TOLERANCE * np.linalg.norm(gradient)
    return ratio if is_parallel and ratio > 0 else None


def classify_step(step: tuple[Step, ...], nodes: int) -> tuple[str, Location] | None:
    """Return CORRECT, UNCLEAR or a key of BUGS, with a location. None means no evidence."""
    first, world_size = step[0], len(step)
    if first.applied_grads is None or any(
        rank_step.local_grads is None or not rank_step.losses for rank_step in step
    ):
        return None
    reached = np.any([rank_step.reached_by_backward for rank_step in step], axis=0)
    local_gradients = np.array([rank_step.local_grads for rank_step in step])[:, reached]
    mean, applied = local_gradients.mean(axis=0), first.applied_grads[reached]
    if not (np.isfinite(mean).all() and mean.any() and applied.any()):
        return None

    ratio = scale_factor(applied, mean)
    if ratio is None:
        is_shared = all(
            np.array_equal(rank_step.applied_grads, first.applied_grads)  # type: ignore[arg-type]
            for rank_step in step
        )
        is_from_one_rank = is_shared and any(
            np.allclose(applied, gradient, rtol=1e-5) for gradient in local_gradients
        )
        return "one rank's" if is_from_one_rank else UNCLEAR, first.location

    # With gradient accumulation, each micro-batch's loss is a fraction of the step's loss.
    loss = first.losses[-1]
    micro_batch_scale, total_scale = loss_scales(step)
    is_unscaled = is_near(micro_batch_scale, 1) or is_near(total_scale, 1)
    if is_near(ratio, world_size) and is_unscaled:
        # Summing summed losses gives the sum over the global batch, which may be intended.
        return UNCLEAR if loss.reduction == "sum" else "summed", first.location
    if nodes > 1 and is_near(ratio, nodes) and is_near(total_scale, 1) and loss.reduction != "sum":
        return "by node", first.location
    if is_near(ratio, 1 / world_size) and is_unscaled and not is_near(ratio * total_scale, 1):
        sample_count = sum(len(forward.sample_hashes) for forward in first.forwards)
        return (
            UNCLEAR if loss.reduction == "sum" and sample_count == world_size else "divided",
            first.location,
        )
    is_divided = is_near(total_scale * world_size, 1) or (
        is_near(micro_batch_scale * world_size, 1) and not is_near(total_scale, 1)
    )
    if is_near(ratio, 1) and is_divided and loss.reduction != "sum":
        return "loss divided", loss.location
    is_suspect = ratio > 1.5 or is_near(ratio, 1 / world_size)
    is_compensated = is_near(ratio * total_scale, 1) or is_near(ratio * micro_batch_scale, 1)
    return UNCLEAR if is_suspect and not is_compensated else CORRECT, first.location
