"""A scheduler, an early stop or the choice of the best checkpoint differs between the ranks."""

import ast
import linecache
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, TypeVar

from ddp_tutorial.checking.data_flow import (
    FUNCTIONS,
    Program,
    Sources,
    Tracer,
    Variable,
    called_name,
    calls_in,
    parts_of,
)
from ddp_tutorial.checking.evaluations import (
    SplitEvaluation,
    carries_data,
    events_after,
    has_unrecorded_communication,
    may_combine,
    other_means,
    split_evaluations,
    until_next_step,
)
from ddp_tutorial.checking.event_logs import EventLog
from ddp_tutorial.checking.events import (
    Collective,
    Condition,
    DataShared,
    LoaderPass,
    LoaderPassEnded,
    PlateauStep,
    ReducedValues,
    Site,
    SliceEvaluated,
    UserFiles,
)
from ddp_tutorial.checking.run import Run
from ddp_tutorial.checking.verdicts import FAULT, Finding, NotChecked, Passed, Verdict
from ddp_tutorial.instrumenting.wording import Location, format_location, format_ranks

LESSON = "12"
TOLERANCE = 1e-4  # Summing the same samples in another order changes the last digits.
EXIT_CALLS = ("exit", "quit", "_exit")
SAVE_CALLS = {"save", "save_file", "save_model", "save_pretrained", "save_state", "copyfile"}
SAVES_OR_COMMUNICATES = re.compile(r"\.save|save_file|copyfile|distributed|broadcast|all_reduce")
LEARNING_RATE = Variable(None, "[lr]")
REDUCE = "All-reduce the value first, so that every rank decides from the same number."
BROADCAST = "Let one rank decide, broadcast its decision, and act on it on every rank."
HANG = "When one rank leaves the loop, the others wait for it in their next collective."
DRIFT = "The ranks will change their learning rates at different times, and their weights diverge."
MAY_AGREE = "the ranks decide from different values at {}, but may agree afterwards"
MAY_BE_CHECKER = "the values at {} may differ by rank only under the checker"

E = TypeVar("E", Condition, PlateauStep)
Guards = list[tuple[ast.expr, bool | None]]


def check(run: Run) -> Verdict:
    decisions = Decisions(run)
    verdicts = [
        *decisions.check_plateaus(),
        *decisions.check_exits(),
        *decisions.check_learning_rates(),
        *decisions.check_saves(),
    ]
    verdicts.sort(key=lambda verdict: [Finding, NotChecked, Passed].index(type(verdict)))
    if not verdicts:
        return NotChecked("no scheduler, early stop or best checkpoint was seen to use a metric")
    if isinstance(verdicts[0], Finding) and has_unrecorded_communication(run):
        return NotChecked(MAY_AGREE.format(format_location(verdicts[0].location)))
    return verdicts[0]


@dataclass
class Exit:
    """A way out of a loop in which the ranks wait for each other."""

    node: ast.stmt
    loops: set[Location]
    guards: Guards


def may_save_or_communicate(file: str) -> bool:
    return any(SAVES_OR_COMMUNICATES.search(line) for line in linecache.getlines(file))


def location_of(site: Site) -> Location:
    return Location(site.file, site.line)


def align(by_rank: dict[int, list[E]]) -> list[dict[int, E]]:
    """Match the events that the ranks recorded at the same point of the run."""
    rows: dict[object, dict[int, E]] = defaultdict(dict)
    for rank, events in by_rank.items():
        seen: Counter[object] = Counter()
        for event in events:
            key = event.stack, event.steps
            seen[key] += 1
            rows[key, seen[key]][rank] = event
    return [row for row in rows.values() if len(row) > 1]


def differ(values: Sequence[float | None], tolerance: float = TOLERANCE) -> bool:
    finite = [value for value in values if value is not None and math.isfinite(value)]
    # The value may be a small difference of two larger numbers, with their rounding errors.
    floor = min(tolerance, TOLERANCE)
    return bool(finite) and not math.isclose(
        min(finite), max(finite), rel_tol=tolerance, abs_tol=floor
    )


def describe(values: dict[int, Any]) -> str:
    first, expected = next(iter(values.items()))
    other = next(rank for rank, value in values.items() if differ([expected, value], 0))
    digits = 5 if differ([expected, values[other]]) else 17
    return f"{expected:.{digits}g} on rank {first} and {values[other]:.{digits}g} on rank {other}"


def is_fractional(value: float | None) -> bool:
    return isinstance(value, float) and math.isfinite(value)


def loops_with_collectives(rank: EventLog) -> set[Location]:
    return {
        loop.location
        for call in rank.events_of(Collective)
        if "buffers" not in call.name  # DDP broadcasts them once in an evaluation.
        for loop in call.iterations
    }


def may_communicate(event: object) -> bool:
    return carries_data(event) or (isinstance(event, DataShared) and event.means != "a file")


class Decisions:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.ranks = {rank.rank: rank for rank in run.ranks}
        self.conditions: dict[Site, dict[int, list[Condition]]] = defaultdict(dict)
        for rank in run.ranks:
            for condition in rank.events_of(Condition):
                self.conditions[condition.site].setdefault(rank.rank, []).append(condition)
        loaded = {
            file for rank in run.ranks for each in rank.events_of(UserFiles) for file in each.files
        }
        # A large project has many files that play no part, such as the definitions of its models.
        files = {site.file for site in self.conditions} | set(
            filter(may_save_or_communicate, loaded)
        )
        self.program = Program(sorted(files))

        self.split_evaluations = split_evaluations(run)
        self.traced: dict[ast.expr, Sources] = {}
        self.metrics: set[Site] = set()  # The comparisons of measured values, unlike counters.
        self.rank_tests: dict[str, dict[int, bool | None]] = {}  # Such as `rank == 0`.
        for node in self.program.parents:
            if isinstance(node, ast.Compare) and self.compares_metric(node):
                self.metrics.add(self.program.site(node))
            elif isinstance(node, ast.If):
                for part, _ in parts_of(node.test, True):
                    self.find_rank_test(part)

    def events(self, node: ast.expr) -> dict[int, list[Condition]]:
        return self.conditions.get(self.program.site(node), {})

    def all_events(self, node: ast.expr) -> list[Condition]:
        return [event for events in self.events(node).values() for event in events]

    def trace(self, guard: ast.expr) -> Sources:
        if guard not in self.traced:
            self.traced[guard] = Tracer(self.program, self.metrics).trace(guard)
        return self.traced[guard]

    def metrics_behind(self, guard: ast.expr) -> list[ast.Compare]:
        comparisons = self.trace(guard).comparisons if self.events(guard) else []
        return [each for each in comparisons if self.program.site(each) in self.metrics]

    def compares_metric(self, node: ast.Compare) -> bool:
        operands = [event.operands for event in self.all_events(node) if None not in event.operands]
        if not operands:
            return False
        is_ordering = not isinstance(node.ops[0], ast.Eq | ast.NotEq)
        if is_ordering and any(is_fractional(value) for pair in operands for value in pair):
            return True
        return self.program.contender(node) is not None and (
            any(is_fractional(value) for pair in operands for value in pair)
            or self.difference(node, sides=(0, 1)) is not None  # A count of correct answers.
        )

    def find_rank_test(self, test: ast.expr) -> None:
        by_rank = self.events(test)
        if len(by_rank) < self.run.world_size:
            return
        seen = [{(each.outcome, each.operands) for each in events} for events in by_rank.values()]
        outcomes = {rank: events[0].outcome for rank, events in by_rank.items()}
        is_constant = all(len(values) == 1 for values in seen)
        has_metric = any(is_fractional(value) for _, pair in set.union(*seen) for value in pair)
        if is_constant and not has_metric and set(outcomes.values()) == {True, False}:
            self.rank_tests[ast.dump(test)] = outcomes

    def difference(self, node: ast.Compare, sides: Sequence[int]) -> dict[int, Condition] | None:
        """Return an evaluation of the comparison in which the ranks had different operands.

        A helper may also serve another decision, so the ranks must differ for each of its callers.
        """
        tolerance = 0 if self.program.reads_clock(node) else TOLERANCE
        by_caller: dict[object, dict[int, Condition] | None] = {}
        for row in align(self.events(node)):
            caller = next(iter(row.values())).stack
            values = [[event.operands[side] for event in row.values()] for side in sides]
            is_different = any(differ(each, tolerance) for each in values)
            by_caller[caller] = by_caller.get(caller) or (row if is_different else None)
        return next(iter(by_caller.values()), None) if all(by_caller.values()) else None

    def describe(self, node: ast.Compare, row: dict[int, Condition]) -> str:
        sides = [{rank: event.operands[side] for rank, event in row.items()} for side in (0, 1)]
        side = 0 if differ(list(sides[0].values()), 0) else 1
        operand = ast.unparse(node.comparators[0] if side else node.left)
        return f"`{operand}` was {describe(sides[side])}"

    def quote(self, node: ast.expr) -> str:
        return f"`{ast.unparse(node)}` at {self.where(node)}"

    def where(self, node: ast.expr) -> str:
        return format_location(location_of(self.program.site(node)))

    def others_went_on(self, steps: int) -> bool:
        """Whether every rank got past this point, so that a missing event means something."""
        run = self.run
        return run.all_ranks_succeeded or bool(run.divergence) or len(run.steps) > steps

    def may_be_artifact(self, row: dict[int, E]) -> bool:
        """Whether the checker may be why the ranks differ, although each has the whole dataset.

        Shuffled passes hold different samples once cut, and SyncBatchNorm does not synchronize.
        """
        rank, event = next(iter(row.items()))
        if self.split_evaluation_before(rank, event):
            return False
        ends = [
            each for each in self.events_before(rank, event) if isinstance(each, LoaderPassEnded)
        ]
        was_cut = bool(ends) and ends[-1].was_truncated and not ends[-1].backwards
        return was_cut or self.run.noted("SyncBatchNorm")

    def events_before(self, rank: int, event: object) -> list[Any]:
        return list(takewhile(lambda each: each is not event, self.ranks[rank].events))

    def split_evaluation_before(self, rank: int, event: object) -> SplitEvaluation | None:
        """Return the split evaluation that this rank ran last, if it has read no data since."""
        evaluations = {each.starts[rank]: each for each in self.split_evaluations}
        since: list[LoaderPass | SliceEvaluated] = []
        for earlier in reversed(self.events_before(rank, event)):
            if isinstance(earlier, LoaderPass | SliceEvaluated):
                if earlier in evaluations:
                    is_last = all(each.location == earlier.location for each in since)
                    return evaluations[earlier] if is_last else None
                if isinstance(earlier, LoaderPass):
                    break
                since.append(earlier)
        return None

    def may_copy_learning_rate(self, rank: int, events: Sequence[object]) -> bool:
        """Whether the script may send this rank's learning rate to the others after it changes."""
        later = [
            each
            for event in events
            for each in until_next_step(events_after(self.ranks[rank], event))
            if may_communicate(each)
        ]
        sends_objects = any("object" in getattr(each, "name", "") for each in later)
        return sends_objects or bool(later and self.program.definitions(LEARNING_RATE))

    def check_plateaus(self) -> Iterator[Verdict]:
        by_rank = {number: rank.events_of(PlateauStep) for number, rank in self.ranks.items()}
        deciders = [rank for rank, events in by_rank.items() if events]
        if not deciders:
            return
        first = by_rank[deciders[0]][0]
        rows = align(by_rank)
        row = next((row for row in rows if differ([each.value for each in row.values()])), None)
        if row:
            first = next(iter(row.values()))
            values = describe({rank: event.value for rank, event in row.items()})
            evidence, fix = f"ReduceLROnPlateau was given {values}.", REDUCE
        elif len(deciders) < self.run.world_size and self.others_went_on(first.steps):
            evidence = f"ReduceLROnPlateau is stepped only on {format_ranks(deciders)}."
            fix = "Step the scheduler on every rank, with an all-reduced or broadcast value."
        else:
            yield (
                Passed() if rows else NotChecked("the ranks' plateau schedulers were not compared")
            )
            return
        if row and self.may_be_artifact(row):
            yield NotChecked(MAY_BE_CHECKER.format(format_location(first.stack[0])))
        elif self.may_copy_learning_rate(deciders[0], by_rank[deciders[0]]):
            yield NotChecked(MAY_AGREE.format(format_location(first.stack[0])))
        else:
            yield Finding(FAULT, first.stack[0], f"{evidence} {DRIFT}", fix)

    def check_guard(self, guard: ast.expr, subject: str, result: str) -> Iterator[Verdict]:
        """Judge a condition on which all ranks must agree, by the metrics that it depends on."""
        location = location_of(self.program.site(guard))
        for comparison in self.metrics_behind(guard):
            by_rank = self.events(comparison)
            start = f"{subject} depends on {self.quote(comparison)}"
            if len(by_rank) < self.run.world_size:
                if not self.others_went_on(self.all_events(comparison)[0].steps):
                    continue
                evidence = f"{start}, which is evaluated only on {format_ranks(by_rank)}."
                fix = BROADCAST
            elif row := self.difference(comparison, sides=(0, 1)):
                if self.may_be_artifact(row):
                    yield NotChecked(MAY_BE_CHECKER.format(self.where(comparison)))
                    continue
                evidence, fix = f"{start}, where {self.describe(comparison, row)}.", REDUCE
            else:
                yield self.check_equal(comparison)
                continue
            if self.reaches_unchanged(comparison, guard):
                yield Finding(FAULT, location, f"{evidence} {result}", fix)
            else:
                yield NotChecked(MAY_AGREE.format(self.where(comparison)))

    def check_equal(self, comparison: ast.Compare) -> Verdict:
        rows = align(self.events(comparison))
        columns = [
            [each.operands[side] for each in row.values()] for row in rows for side in (0, 1)
        ]
        if rows and not any(map(differ, columns)):
            return Passed()
        return NotChecked(f"{self.where(comparison)} compares values that sometimes differ by rank")

    def reaches_unchanged(self, comparison: ast.Compare, guard: ast.expr) -> bool:
        """Whether the guard follows the comparison, with never any communication between them."""
        source, target = self.program.site(comparison), self.program.site(guard)
        if source == target:
            return True
        is_pending = has_communicated = was_reached = False
        for event in self.ranks[min(self.events(comparison))].events:
            if isinstance(event, Condition) and event.site == source:
                is_pending = True
            elif isinstance(event, Condition) and event.site == target and is_pending:
                if has_communicated:
                    return False
                is_pending, was_reached = False, True
            elif is_pending and may_communicate(event):
                has_communicated = True
        return was_reached

    def check_exits(self) -> Iterator[Verdict]:
        exits = list(self.find_exits())
        for each in exits:
            if self.run.noted("Join"):
                yield NotChecked("under Join, the ranks may leave a loop at different times")
                return
            verdicts = list(self.check_exit(each, exits))
            if self.tells_others(each):
                location = Location(self.program.file(each.node), each.node.lineno)
                unsure = NotChecked(MAY_AGREE.format(format_location(location)))
                verdicts = [unsure if isinstance(one, Finding) else one for one in verdicts]
            yield from verdicts

    def check_exit(self, exit: Exit, exits: list[Exit]) -> Iterator[Verdict]:
        able = self.ranks_that_reach(exit)
        if not able:
            return
        if len(able) < self.run.world_size:
            yield self.check_partial_exit(exit, able, exits)
            return
        for guard, _ in exit.guards:
            yield from self.check_guard(guard, "Leaving the loop", HANG)
            sources = self.trace(guard)
            is_recorded = bool(self.events(guard))
            if self.metrics_behind(guard):
                continue
            if sources.is_communicated and is_recorded:
                yield Passed()
            elif (sources.is_unknown and is_recorded) or self.awaits_metric(sources):
                yield NotChecked(f"the ranks may not always agree on {self.quote(guard)}")

    def awaits_metric(self, sources: Sources) -> bool:
        """Whether the run ended before a comparison with the best value so far was reached."""
        return any(
            not self.events(each) and self.program.contender(each) is not None
            for each in sources.comparisons
        )

    def check_partial_exit(self, exit: Exit, able: set[int], exits: list[Exit]) -> Verdict:
        location = Location(self.program.file(exit.node), exit.node.lineno)
        events = [event for guard, _ in exit.guards for event in self.all_events(guard)]
        alternatives = [
            other
            for other in exits
            if other.loops & exit.loops and self.ranks_that_reach(other) - able
        ]
        if any(self.metrics_behind(guard) for guard, _ in exit.guards):
            is_fault = not any(map(self.may_follow_metric, alternatives))
        else:  # The others may end at the same point, by another exit or with the loop itself.
            is_fault = not alternatives and self.run.noted("truncated") and self.has_limit(exit)
        if is_fault and self.others_went_on(min(event.steps for event in events)):
            evidence = f"Only {format_ranks(able)} can leave the loop here. {HANG}"
            return Finding(FAULT, location, evidence, BROADCAST)
        return NotChecked(
            f"only {format_ranks(able)} can leave the loop at {format_location(location)}, but the "
            "others may leave it in another way"
        )

    def may_follow_metric(self, exit: Exit) -> bool:
        traced = [self.trace(guard) for guard, _ in exit.guards]
        is_told = any(each.is_communicated or each.is_unknown for each in traced)
        return is_told or any(self.metrics_behind(guard) for guard, _ in exit.guards)

    def has_limit(self, exit: Exit) -> bool:
        """Whether the exit waits for a counter to reach a limit that this run did not reach."""
        for guard, wanted in exit.guards:
            events = next(iter(self.events(guard).values()), [])
            is_counting = len({event.operands for event in events}) > 1
            if is_counting and all(event.outcome == (not wanted) for event in events):
                return wanted is not None
        return False

    def ranks_that_reach(self, exit: Exit) -> set[int]:
        able = set(self.ranks)
        for guard, wanted in exit.guards:
            outcomes = self.rank_tests.get(ast.dump(guard))
            if outcomes and wanted is not None:
                able &= {rank for rank, outcome in outcomes.items() if outcome == wanted}
        for guard, wanted in exit.guards:
            # An outer test of a metric may send the ranks different ways, which is judged apart.
            has_split_before = any(
                self.metrics_behind(other) and len(self.events(other)) == self.run.world_size
                for other, _ in exit.guards
                if other is not guard
            )
            if self.events(guard) and wanted is not None and not has_split_before:
                able &= self.events(guard).keys()
        return able

    def tells_others(self, exit: Exit) -> bool:
        """Whether the branch calls a collective, through which the others may learn of the exit."""
        branch = self.program.parents[exit.node]
        return isinstance(branch, ast.If) and any(
            called_name(call) in self.program.communicating
            for statement in (branch.body if exit.node in branch.body else branch.orelse)
            for call in calls_in(statement)
        )

    def find_exits(self) -> Iterator[Exit]:
        program = self.program
        synchronized = set.intersection(*map(loops_with_collectives, self.run.ranks))
        for node in program.parents:
            if not isinstance(node, ast.Break | ast.Return | ast.While | ast.Expr | ast.Raise):
                continue
            local = takewhile(lambda each: not isinstance(each, FUNCTIONS), program.ancestors(node))
            loops = [each for each in local if isinstance(each, ast.For | ast.While)]
            if isinstance(node, ast.While):
                loops, guards = [node], list(parts_of(node.test, False))
            elif isinstance(node, ast.Break):
                loops = loops[:1]
                guards = program.guards(node, until=loops[0])
            elif (isinstance(node, ast.Return) and loops) or is_clean_exit(node):
                guards = program.guards(node, until=loops[-1] if loops else None)
            else:
                continue
            left = {Location(program.file(node), loop.lineno) for loop in loops}
            events = [event for guard, _ in guards for event in self.all_events(guard)]
            if is_clean_exit(node):
                left = {loop for event in events for loop in event.loops}
            if events and left & synchronized:
                yield Exit(node, left & synchronized, guards)

    def check_learning_rates(self) -> Iterator[Verdict]:
        """Judge a scheduler that the user has written, which sets `group["lr"]`."""
        program = self.program
        values = [value for value, _ in program.definitions(LEARNING_RATE)]
        setters = {getattr(program.scopes(value)[0], "name", "") for value in values}
        calls = [call for name in setters - {""} for call in program.calls.get(name, [])]
        for node in [*values, *calls]:
            for guard, _ in program.guards(node):
                for verdict in self.check_guard(guard, "The learning rate", DRIFT):
                    by_rank = self.events(guard)
                    rank = min(by_rank)
                    may_agree = self.may_copy_learning_rate(rank, by_rank[rank])
                    if isinstance(verdict, Finding) and may_agree:
                        yield NotChecked(MAY_AGREE.format(self.where(guard)))
                    else:
                        yield verdict

    def check_saves(self) -> Iterator[Verdict]:
        program = self.program
        guards = {
            guard: None
            for name in sorted(program.callers_of(SAVE_CALLS))
            for call in program.calls.get(name, [])
            for guard, _ in program.guards(call, with_jumps=True)
        }
        for guard in guards:
            for comparison in self.metrics_behind(guard):
                side = self.contender(comparison)
                if side is not None and not program.reads_clock(comparison):
                    yield self.check_best(comparison, side, guard)

    def contender(self, comparison: ast.Compare) -> int | None:
        """If one side is the best value so far of the other, return the other's index, 0 or 1."""
        events = next(iter(self.events(comparison).values()))
        for side in (0, 1):
            for earlier, later in zip(events, events[1:]):
                value = earlier.operands[side]
                became_best = earlier.operands[1 - side] != value == later.operands[1 - side]
                if is_fractional(value) and became_best:
                    return side
        return self.program.contender(comparison)

    def check_best(self, comparison: ast.Compare, side: int, guard: ast.expr) -> Verdict:
        """One rank may choose alone, if its value stands for the whole validation set."""
        by_rank = self.events(comparison)
        row = self.difference(comparison, sides=[side])
        if len(by_rank) > 1 and align(by_rank) and not row:
            values = [[each.operands[side] for each in one.values()] for one in align(by_rank)]
            if not any(map(differ, values)):
                return Passed()
        rank = min(row or by_rank)
        event = row[rank] if row else by_rank[rank][0]
        start = f"The best checkpoint is chosen by {self.quote(comparison)}"
        if evaluation := self.split_evaluation_before(rank, event):
            later = events_after(self.ranks[rank], evaluation.starts[rank])
            between = list(takewhile(lambda each: each is not event, later))
            has_barrier = any("barrier" in getattr(each, "name", "") for each in between)
            is_local = not (other_means(self.run, evaluation) and (has_barrier or not row))
            evidence = f"{start}, after rank {rank} has evaluated only its own share of the dataset"
            evidence += f": {self.describe(comparison, row)}." if row else "."
        else:  # With no forward pass since the last step, the value is a training loss.
            between = until_next_step(reversed(self.events_before(rank, event)))
            is_local = bool(row) and not any(each.follows_forward for each in by_rank[rank])
            evidence = f"{start}, where {self.describe(comparison, row)}." if row else ""
        is_local = is_local and self.ignores_others(between, event.operands[side], row, side)
        if is_local and self.reaches_unchanged(comparison, guard):
            return Finding(FAULT, location_of(self.program.site(guard)), evidence, REDUCE)
        return NotChecked(
            f"rank {rank} chooses the best checkpoint at {self.where(comparison)}, from a value "
            "that may or may not cover the whole dataset"
        )

    def ignores_others(
        self, events: list[Any], value: Any, row: dict[int, Condition] | None, side: int
    ) -> bool:
        """Whether the value owes nothing to the other ranks, given the events that led to it."""
        if any(isinstance(event, DataShared) and event.means != "a file" for event in events):
            return False
        calls = list(filter(may_combine, events))
        if not calls:
            return True
        reduced = [event.values for event in events if isinstance(event, ReducedValues)]
        if not row or len(reduced) < len(calls) or any(call.name != "all_reduce" for call in calls):
            return False
        # One rank may finish the computation alone, while the others keep a placeholder.
        values: list[Any] = [event.operands[side] for event in row.values()]
        if not all(values) or differ(values, tolerance=0.45):
            return False
        totals = [total for each in reduced for total in each]
        divisors = [1, self.run.world_size, *filter(None, totals)]
        results = [scale * a / b for a in totals for b in divisors for scale in (1, 100)]
        return all(differ([value, result]) for result in results)


def is_clean_exit(node: ast.stmt) -> bool:
    """An exit with an error is left out: the launcher then stops the other ranks, as intended."""
    call = node.exc if isinstance(node, ast.Raise) else getattr(node, "value", None)
    if isinstance(call, ast.Name):
        return call.id == "SystemExit"
    if not isinstance(call, ast.Call) or called_name(call) not in (*EXIT_CALLS, "SystemExit"):
        return False
    return all(isinstance(code, ast.Constant) and not code.value for code in call.args)
