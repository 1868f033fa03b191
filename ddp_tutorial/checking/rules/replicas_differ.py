"""The replicas diverge: ranks hold different weights after a step."""

import numpy as np

from ddp_tutorial.checking.events import Collective, Step
from ddp_tutorial.checking.run import Run
from ddp_tutorial.checking.verdicts import FAULT, Finding, NotChecked, Passed, Verdict
from ddp_tutorial.instrumenting.wording import format_ranks

LESSON = "03"
ROUNDING_TOLERANCE = 1e-6  # Relative to the parameter's norm.
DRIFT_TOLERANCE = 0.01  # Relative to how far the parameter has moved since the first step.
FIX_INITIAL_WEIGHTS = (
    "Broadcast rank 0's weights before the first step, as DDP does when it wraps a model."
)
FIX_UPDATES = "Make every change to the weights or the optimizer in the same way on all ranks."


def check(run: Run) -> Verdict:
    if run.noted("sharded"):
        return NotChecked("the weights are sharded, so no rank holds a replica")
    if not run.steps:
        return check_idle_ranks(run) or NotChecked("no step was taken")
    verdicts = [check_optimizer(run, steps) for steps in run.steps_by_optimizer]
    for kind in (Finding, NotChecked, Passed):
        for verdict in verdicts:
            if isinstance(verdict, kind):
                return verdict
    return NotChecked("the ranks train different parameters")


def check_idle_ranks(run: Run) -> Finding | None:
    idle = [rank.rank for rank in run.ranks if not rank.events_of(Step) and rank.note("backward")]
    steps = [step for rank in run.ranks for step in rank.events_of(Step)]
    if not (idle and len(steps) > 1 and run.all_ranks_succeeded):
        return None
    evidence = f"The weights changed on the other ranks, but never on {format_ranks(idle)}."
    return Finding(FAULT, steps[0].location, evidence, "Call optimizer.step() on every rank.")


def check_optimizer(run: Run, steps: list[tuple[Step, ...]]) -> Verdict:
    trained = np.any([rank_step.reached_by_backward for rank_step in steps[-1]], axis=0)
    history = [np.array([rank_step.weights for rank_step in step]) for step in steps]
    if len(steps) == 1:
        if any(rank_step.weights_after is None for rank_step in steps[0]):
            return NotChecked("only one step was seen")
        history.append(np.array([rank_step.weights_after for rank_step in steps[0]]))
    if not trained.any():
        return NotChecked("no backward pass reached the optimizer's weights")
    if not np.isfinite(history[-1]).all():
        return NotChecked("the weights became NaN or infinite")

    diverged_by_step = [diverged_weights(weights, history[0]) & trained for weights in history]
    differs = [diverged.any() for diverged in diverged_by_step]
    if not any(differs[1:]):
        return Passed()
    first = differs.index(True)
    if not all(differs[first:]):
        return NotChecked("the replicas diverged and then agreed again, as in local SGD")
    if run.noted("subgroups") or run.noted("point to point"):
        return NotChecked(
            "the replicas differ, which may be intended because the script uses subgroups or "
            "send/recv"
        )

    diverged = diverged_by_step[max(first, 1)]
    gathers = sum("all_gather" in call.name for call in run.ranks[0].events_of(Collective))
    if (
        first == 0
        and gathers >= len(steps)
        and is_only_part_of_model(run, diverged_by_step[0], trained)
    ):
        return NotChecked(
            "some parameters seem to be rank-specific, as in a classifier head that is split by "
            "class"
        )
    other_rank = int(
        np.abs(history[first] - history[first][0])[:, diverged_by_step[first]]
        .sum(axis=(1, 2))
        .argmax()
    )
    finding = explain(steps[max(first - 1, 0)], first, other_rank, diverged, trained)
    return refine_for_partial_load(run, finding)


def is_only_part_of_model(run: Run, diverged: np.ndarray, trained: np.ndarray) -> bool:
    return bool(diverged.sum() < trained.sum()) or len(run.steps_by_optimizer) > 1


def refine_for_partial_load(run: Run, finding: Finding) -> Finding:
    """If only some ranks loaded weights and no other cause was found, point at that line."""
    loads = [rank.note("loaded weights") for rank in run.ranks]
    if finding.fix not in (FIX_INITIAL_WEIGHTS, FIX_UPDATES) or all(loads) or not any(loads):
        return finding
    location = next(load.location for load in loads if load)
    return Finding(FAULT, location, finding.evidence, "Load the weights on every rank.")


def diverged_weights(weights: np.ndarray, at_start: np.ndarray) -> np.ndarray:
    """For each parameter, whether its value on any rank differs from rank 0's."""
    difference = np.linalg.norm(weights - weights[0], axis=2).max(axis=0)
    norm = np.linalg.norm(weights[0], axis=1)
    moved = np.linalg.norm(weights[0] - at_start[0], axis=1)
    result: np.ndarray = difference > np.maximum(ROUNDING_TOLERANCE * norm, DRIFT_TOLERANCE * moved)
    return result


def explain(
    step: tuple[Step, ...],
    step_number: int,
    other_rank: int,
    diverged: np.ndarray,
    trained: np.ndarray,
) -> Finding:
    rank_0_step, other_step = step[0], step[other_rank]
    names = [name for name, differs in zip(rank_0_step.names, diverged) if differs]
    all_diverged = diverged.sum() == trained.sum()
    what = "different weights" if all_diverged else f"different values of {', '.join(names[:3])}"
    evidence_start = f"Ranks 0 and {other_rank} hold {what} after step {max(step_number, 1)}"
    backward = rank_0_step.losses[-1].location if rank_0_step.losses else rank_0_step.location

    if (
        rank_0_step.backwards != other_step.backwards
        and rank_0_step.collectives != other_step.collectives
    ):
        fix = "Skip a step on all ranks or on none, by all-reducing the decision first."
        return Finding(
            FAULT,
            rank_0_step.location,
            f"{evidence_start}: one of them took a step that the other skipped.",
            fix,
        )
    if rank_0_step.applied_grads is not None and other_step.applied_grads is not None:
        difference = np.linalg.norm(
            (rank_0_step.applied_grads - other_step.applied_grads)[diverged]
        )
        if difference > 1e-4 * np.linalg.norm(rank_0_step.applied_grads[diverged]):
            return Finding(
                FAULT,
                backward,
                f"{evidence_start}: each rank applied a different gradient.",
                gradient_fix(rank_0_step, all_diverged),
            )
    if step_number == 0:
        evidence = f"{evidence_start}: they started from different weights."
        return Finding(FAULT, rank_0_step.location, evidence, FIX_INITIAL_WEIGHTS)
    if rank_0_step.learning_rates != other_step.learning_rates:
        rates = f"{max(rank_0_step.learning_rates):.6g} and {max(other_step.learning_rates):.6g}"
        fix = "Step the scheduler on every rank. If it uses a metric, all-reduce the metric first."
        return Finding(
            FAULT,
            rank_0_step.location,
            f"{evidence_start}: their learning rates were {rates}.",
            fix,
        )
    return Finding(FAULT, rank_0_step.location, f"{evidence_start}.", FIX_UPDATES)


def gradient_fix(step: Step, all_diverged: bool) -> str:
    if step.added_after_sync and step.has_ddp:
        return (
            "The step's last micro-batch was not all-reduced. Run both its forward and its "
            "backward pass outside no_sync(). If you set require_backward_grad_sync instead, set "
            "it before the forward pass, which is where DDP reads it."
        )
    if step.added_after_sync:
        return "All-reduce the gradients after the step's last backward pass."
    if step.all_reduces and all_diverged:
        return (
            "Process the gradients identically on all ranks after the all-reduce. For example, "
            "clip by the norm of the averaged gradient."
        )
    if not step.has_ddp:
        return "Wrap the model in DistributedDataParallel, or all-reduce every gradient in place."
    if not all_diverged:
        return "Add these parameters to the model, with requires_grad=True, before DDP wraps it."
    return (
        "Run the forward pass through the DDP wrapper, and keep each step's last micro-batch "
        "outside no_sync()."
    )
