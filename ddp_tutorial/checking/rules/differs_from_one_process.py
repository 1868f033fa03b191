"""The first gradient is not the one that a single process gets from the same samples.

Many correct scripts differ from one process, such as one with a summed loss or local negatives. So
a difference is a finding only if the numbers show one of three causes: the ranks' samples count
unequally, the same loss has another gradient, or a mean is scaled by the world size.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from ddp_tutorial.checking.event_logs import EventLog
from ddp_tutorial.checking.events import FirstStep, ScriptEnded, Step
from ddp_tutorial.checking.experiments import record_run
from ddp_tutorial.checking.job import StopReason
from ddp_tutorial.checking.one_process import record_one_process, replay_of
from ddp_tutorial.checking.plan import Plan, Replay
from ddp_tutorial.checking.run import Run
from ddp_tutorial.checking.verdicts import WARNING, Finding, NotChecked, Passed, Verdict

LESSON = "14"
TOLERANCE = 1e-3  # Of the gradient's norm. Rounding in float32 stays far below it.
SMALL_DIFFERENCE = 0.02  # Rounding, as in a compressed all-reduce, can explain this much.


class NoComparison(Exception):
    """The message says why the rule is not checked."""


@dataclass
class Process:
    """The first step of a rank, or of the single process."""

    step: Step
    first: FirstStep

    @property
    def gradient(self) -> np.ndarray:
        return np.ravel(self.step.applied_grads)  # type: ignore[arg-type]

    @property
    def tolerance(self) -> float:
        return max(TOLERANCE, 4 * self.first.epsilon)


def check(run: Run) -> Verdict:
    if run.stop_reason in (StopReason.TIMEOUT, StopReason.OUT_OF_MEMORY):
        return NotChecked("there was no time or memory left for a run in one process")
    try:
        ranks = first_steps(run)
        plan = replace(
            run.plan,
            first_step_only=True,
            purpose="to compare its first gradient with one process's",
        )
        if not any(rank.first.needs_control for rank in ranks):
            return compare(plan, ranks)
        with record_run(plan) as controlled_run:
            if controlled_run.stop_reason is not StopReason.STEP_LIMIT:
                raise NoComparison(
                    "the run with fixed random numbers and BatchNorm in eval mode "
                    + describe_failure(controlled_run)
                )
            return compare(plan, first_steps(controlled_run))
    except NoComparison as reason:
        return NotChecked(str(reason))


def first_step_of(log: EventLog) -> Process | None:
    first, steps = log.last_event(FirstStep), log.events_of(Step)
    if not first or not steps or steps[0].applied_grads is None or not steps[0].losses:
        return None
    return Process(steps[0], first)


def first_steps(run: Run) -> list[Process]:
    if run.noted("sharded") or run.noted("subgroups"):
        raise NoComparison("the gradients are sharded, or averaged within subgroups")
    ranks = [process for log in run.ranks if (process := first_step_of(log))]
    if not run.steps or len(ranks) < run.world_size:
        raise NoComparison("no optimizer step with a gradient was seen")
    if not np.isfinite(ranks[0].gradient).all() or not ranks[0].gradient.any():
        raise NoComparison("the first gradient is zero or not finite")
    for rank in ranks:
        if not is_close(rank.step.weights, ranks[0].step.weights, 1e-6):
            raise NoComparison("the ranks start from different weights")
        if not is_close(rank.gradient, ranks[0].gradient, rank.tolerance):
            raise NoComparison("the ranks apply different gradients")
    if not any(rank.first.passes for rank in ranks):
        raise NoComparison("the batches do not come from a DataLoader")
    if not replay_of([rank.first for rank in ranks]).batches:
        raise NoComparison("the first batches could not be stored on every rank")
    return ranks


def run_one_process(plan: Plan, replay: Replay, rank_0: Process) -> Process:
    with record_one_process(plan, replay) as run:
        # Frameworks start no process group for one process, so the run may have no ranks.
        single = next(filter(None, map(first_step_of, run.logs.by_pid.values())), None)
        if single is None:
            raise NoComparison(f"in one process, the script {describe_failure(run)}")
    if not is_close(single.step.weights, rank_0.step.weights, 1e-6):
        raise NoComparison("one process could not be given the ranks' initial weights")
    if single.step.backwards != rank_0.step.backwards:
        raise NoComparison(
            f"one process accumulates {single.step.backwards} micro-batches in a step, and a rank "
            f"{rank_0.step.backwards}"
        )
    if not np.isfinite(single.gradient).all() or not single.gradient.any():
        raise NoComparison("in one process, the first gradient is zero or not finite")
    return single


def describe_failure(run: Run) -> str:
    if run.stop_reason is StopReason.TIMEOUT:
        return "took no step before --timeout"
    ends = [end for log in run.logs.by_pid.values() for end in log.events_of(ScriptEnded)]
    errors = [end.error for end in sorted(ends, key=lambda end: end.time) if end.error]
    return f"failed ({errors[0].splitlines()[0][:200]})" if errors else "took no step"


def compare(plan: Plan, ranks: list[Process]) -> Verdict:
    replay = replay_of([rank.first for rank in ranks])
    single = run_one_process(plan, replay, ranks[0])
    if is_close(ranks[0].gradient, single.gradient, single.tolerance):
        return Passed()
    if finding := find_mean_of_means(ranks, single):
        return finding
    difference = describe_difference(ranks, single)
    ratio = length_ratio(ranks[0].gradient, single.gradient)
    is_parallel = is_close(ranks[0].gradient, ratio * single.gradient, single.tolerance)
    rate, single_rate = max(ranks[0].step.learning_rates), max(single.step.learning_rates)
    if is_parallel and rate != single_rate and is_close(ratio * rate, single_rate, 0.01):
        return NotChecked(f"{difference}, and the learning rate makes up for it")
    # A gradient that is only too long has lost nothing.
    if not (is_parallel and ratio > 1) and (finding := find_lost_gradient(ranks, single)):
        return finding
    if is_close(ranks[0].gradient, single.gradient, SMALL_DIFFERENCE):
        return NotChecked(f"{difference}, which is too little to tell a cause from rounding")
    if not is_parallel:
        return NotChecked(
            f"{difference}, which is expected if a sample's loss depends on the rest of its local "
            "batch, as with local negatives or mixup, or on random numbers"
        )
    if is_close(ratio, 1, 0.1):
        return NotChecked(f"{difference}, which is too little to come from the world size")

    # A mean stays the same if every sample is there twice. A sum does not.
    twice = {position: parts * 2 for position, parts in replay.batches.items()}
    doubled = run_one_process(plan, replace(replay, batches=twice), ranks[0])
    if not is_close(doubled.gradient, single.gradient, single.tolerance):
        return NotChecked(
            f"{difference}, which is expected of a loss that is a sum, or a sum divided by a fixed "
            "batch size"
        )
    loss = ranks[0].step.losses[-1]
    return Finding(
        WARNING,
        loss.scaled_at[0] if loss.scaled_at else loss.location,
        f"On the same samples, {difference}. The loss is a mean, so its gradient should not "
        "depend on the world size. This changes the size of SGD's steps, and the effect of "
        "gradient clipping.",
        "Unless you intend this, call backward() on the local mean loss, and leave the averaging "
        "over ranks to DDP.",
    )


def is_close(value: np.ndarray | float, target: np.ndarray | float, tolerance: float) -> bool:
    if np.shape(value) != np.shape(target):
        return False
    return bool(np.linalg.norm(value - target) <= tolerance * np.linalg.norm(target))


def length_ratio(gradient: np.ndarray, reference: np.ndarray) -> float:
    return float(np.linalg.norm(gradient) / np.linalg.norm(reference))


def describe_difference(ranks: list[Process], single: Process) -> str:
    gradient, reference = ranks[0].gradient, single.gradient
    ratio = length_ratio(gradient, reference)
    subject = f"the first gradient on {len(ranks)} ranks"
    if is_close(gradient, ratio * reference, single.tolerance):
        return f"{subject} has the direction of one process's, but {ratio:.3g} times its length"
    # These are estimates, because the gradients are known only by their random projections.
    cosine = gradient @ reference / (ratio * reference @ reference)
    degrees = math.degrees(math.acos(np.clip(cosine, -1, 1)))
    return (
        f"{subject} points roughly {float(f'{degrees:.2g}'):g}° away from one process's, and has "
        f"about {ratio:.2f} times its length"
    )


def find_lost_gradient(ranks: list[Process], single: Process) -> Finding | None:
    """The ranks gather tensors and compute one process's loss, and yet get another gradient."""
    mean_loss = float(np.mean([sum(rank.first.losses) for rank in ranks]))
    has_same_loss = is_close(mean_loss, sum(single.first.losses), 1e-5)
    is_far = not is_close(ranks[0].gradient, single.gradient, SMALL_DIFFERENCE)
    gather = ranks[0].first.gather
    if not (gather and has_same_loss and is_far):
        return None
    return Finding(
        WARNING,
        gather,
        f"On the same samples, {describe_difference(ranks, single)}, although the loss is the "
        "same. dist.all_gather has no backward pass, so no gradient flows back to the ranks "
        "whose tensors were gathered.",
        "Unless you intend this, gather in an autograd function whose backward pass all-reduces "
        "the gradient, as torch.distributed.nn.all_gather does.",
    )


def sample_weights(ranks: list[Process], single: Process) -> np.ndarray | None:
    """Return the weights under which the local gradients average to one process's, if any do.

    There is a row for each rank, and a column for each micro-batch. DDP gives each a weight of 1.
    """
    if len({rank.first.local_grads.shape for rank in ranks}) > 1:
        return None
    local_grads = np.concatenate([rank.first.local_grads for rank in ranks])
    applied, total = ranks[0].gradient, local_grads.sum(axis=0)
    if not total.any() or not np.isfinite(total).all():
        return None
    shares = local_grads * length_ratio(applied, total)
    # With too few equations, some weights would fit any gradient.
    is_determined = np.count_nonzero(total) >= len(shares) + 4
    if not is_determined or not is_close(shares.sum(axis=0), applied, single.tolerance):
        return None
    weights = np.linalg.lstsq(shares.T, single.gradient, rcond=None)[0]
    residual = np.linalg.norm(weights @ shares - single.gradient)
    if residual > 0.05 * np.linalg.norm(applied - single.gradient) + 1e-6 * np.linalg.norm(applied):
        return None
    # A weight of 0 would mean that one process has left those samples out.
    if (weights[shares.any(axis=1)] < 1e-3).any():
        return None
    # The weights of a mean average to 1. Those of a root mean square fall short by var / 2.
    rounding = max(1e-5, single.first.epsilon)
    slack = max(min(weights.var() / 5, TOLERANCE), rounding)
    if weights.var() < 5 * rounding or abs(weights.mean() - 1) > slack:
        return None
    return weights.reshape(len(ranks), -1)


def find_mean_of_means(ranks: list[Process], single: Process) -> Finding | None:
    weights = sample_weights(ranks, single)
    if weights is None:
        return None
    shares = ", ".join(f"{share:.1%}" for share in weights.sum(axis=1) / weights.sum())
    return Finding(
        WARNING,
        ranks[0].step.losses[-1].location,
        f"On the same samples, {describe_difference(ranks, single)}. It is a mean of means: every "
        f"rank counts equally, but in one process their samples make up {shares} of the loss. "
        "This happens when the ranks have different numbers of samples or tokens, or different "
        "sums of class weights.",
        "If every sample or token should count equally, all-reduce their number, and call "
        "backward() on local_sum * world_size / global_count.",
    )
