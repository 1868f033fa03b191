"""One recorded run of a script, with the ranks' events aligned so that rules can compare them."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ddp_tutorial.checking.divergence import Divergence, find_divergence
from ddp_tutorial.checking.event_logs import EventLog, EventLogs
from ddp_tutorial.checking.events import (
    MANUAL_UPDATE,
    LoaderPass,
    LoaderPassEnded,
    ScriptEnded,
    Step,
)
from ddp_tutorial.checking.job import StopReason
from ddp_tutorial.checking.plan import Plan, ScratchDir
from ddp_tutorial.instrumenting.wording import Location


@dataclass
class Run:
    plan: Plan
    scratch: ScratchDir
    logs: EventLogs
    stop_reason: StopReason
    exit_codes: list[int]
    output_tail: list[str]

    @cached_property
    def ranks(self) -> list[EventLog]:
        return self.logs.ranks()

    @property
    def world_size(self) -> int:
        return len(self.ranks)

    @property
    def all_ranks_succeeded(self) -> bool:
        return bool(self.ranks) and all(rank.succeeded for rank in self.ranks)

    @property
    def has_dead_rank(self) -> bool:
        """Whether a rank was killed or crashed outside Python, which leaves its peers blocked."""
        return any(not rank.last_event(ScriptEnded) and not rank.is_waiting for rank in self.ranks)

    def noted(self, subject: str) -> bool:
        return any(rank.note(subject) for rank in self.ranks)

    def overlay_path(self, path: Path) -> Path:
        """The script's own copy of a file. It exists until the scratch folder is deleted."""
        return self.scratch.overlay / path.resolve().relative_to("/")

    @cached_property
    def divergence(self) -> Divergence | None:
        return find_divergence(self.ranks)

    @cached_property
    def steps(self) -> list[tuple[Step, ...]]:
        """One tuple per step, with a Step for each rank, up to where the ranks fell out of step."""
        steps = list(zip(*map(optimizer_steps, self.ranks)))
        for rank in self.ranks:
            if left := rank.note("left Join"):  # After a Join, the ranks' step counts differ.
                steps = steps[: left.steps]
        if self.divergence:
            limit = self.divergence.index
            steps = [
                step for step in steps if all(rank_step.collectives <= limit for rank_step in step)
            ]
        return steps

    @cached_property
    def steps_by_optimizer(self) -> list[list[tuple[Step, ...]]]:
        """The steps of each optimizer, if all ranks trained the same parameters in them."""
        grouped = defaultdict(list)
        for step in self.steps:
            signatures = {(rank_step.optimizer, tuple(rank_step.names)) for rank_step in step}
            if len(signatures) == 1 and step[0].names:
                grouped[signatures.pop()].append(step)
        return list(grouped.values())

    @cached_property
    def epochs(self) -> list[tuple[LoaderPass, ...]]:
        """One tuple per pass over a training loader, with a LoaderPass for each rank."""
        return list(zip(*map(training_passes, self.ranks)))

    @cached_property
    def evaluations(self) -> list[tuple[LoaderPass, ...]]:
        """The loader passes that all ranks made with forward passes but no backward pass."""
        by_rank = [evaluation_passes(rank) for rank in self.ranks]
        shared = [
            key for key in by_rank[0] if all(key in loader_passes for loader_passes in by_rank)
        ]
        return [tuple(loader_passes[key] for loader_passes in by_rank) for key in shared]


def optimizer_steps(rank: EventLog) -> list[Step]:
    """Return the optimizers' steps, or the manual updates if the rank used no optimizer.

    Before an optimizer's first step, any change to the weights is recorded as a manual update.
    """
    steps = rank.events_of(Step)
    return [step for step in steps if step.optimizer != MANUAL_UPDATE] or steps


def training_passes(rank: EventLog) -> list[LoaderPass]:
    trained_on = {forward.loader_pass for step in rank.events_of(Step) for forward in step.forwards}
    return [
        loader_pass
        for loader_pass in rank.events_of(LoaderPass)
        if loader_pass.number in trained_on
    ]


def evaluation_passes(rank: EventLog) -> dict[tuple[Location, int], LoaderPass]:
    evaluated = {
        end.number for end in rank.events_of(LoaderPassEnded) if end.forwards and not end.backwards
    }
    found, pass_counts = {}, Counter[Location]()
    for loader_pass in rank.events_of(LoaderPass):
        if loader_pass.number in evaluated:
            pass_counts[loader_pass.location] += 1
            found[loader_pass.location, pass_counts[loader_pass.location]] = loader_pass
    return found


def splits_different_subsets(loader_passes: tuple[LoaderPass, ...]) -> bool:
    """Whether each rank's sampler takes a share of a Subset that is not the same on all ranks."""
    hashes = {loader_pass.subset_hash for loader_pass in loader_passes}
    are_shares = all(loader_pass.reads_part for loader_pass in loader_passes)
    return are_shares and None not in hashes and len(hashes) > 1


def end_of_pass(rank: EventLog, loader_pass: LoaderPass) -> LoaderPassEnded | None:
    return next(
        (end for end in rank.events_of(LoaderPassEnded) if end.number == loader_pass.number), None
    )
