"""Makes `if step % 1000 == 0: save()` fire at step 3 too, so that a short run reaches it."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from ddp_tutorial.checking.events import Effect
from ddp_tutorial.checking.plan import Truncation
from ddp_tutorial.checking.recording.effects import Call, CallGraph, SourceFile
from ddp_tutorial.checking.recording.recorder import Recorder

FORCED_COUNT = 3
# DDP rebuilds its buckets in the second step. Its broadcast would collide with one that a rank
# makes alone, which is harmless at any later step.
STEPS_BEFORE_FORCING = 2
WORTH_REACHING = Effect.SAVE | Effect.COLLECTIVE | Effect.EVALUATION
STARTS_A_STEP_OR_AN_EPOCH = {Call(".zero_grad"), Call("iter")}


@dataclass
class Period:
    """One `count % interval` in a condition."""

    # The calls under every use of this interval. All uses are forced or none, so that they agree.
    calls: frozenset[Call]
    is_nested: bool  # It is tested only when another periodic condition holds.
    previous: tuple[int, int] | None = None  # The count and the steps when it was last tested.

    def is_worth_forcing(self, call_graph: CallGraph) -> bool:
        """Whether it saves, evaluates or communicates, and leaves the training as it is."""
        effects = call_graph.effects_of(self.calls)
        changes_training = effects & Effect.TRAINING or self.calls & STARTS_A_STEP_OR_AN_EPOCH
        return bool(effects & WORTH_REACHING) and not changes_training


def is_tested_remainder(node: ast.AST, parent: ast.AST | None) -> bool:
    """Whether this is an `a % b` that is compared with zero or used as a condition."""
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod)):
        return False
    if isinstance(parent, ast.Compare):
        return [ast.unparse(each) for each in parent.comparators] == ["0"]
    is_negated = isinstance(parent, ast.UnaryOp) and isinstance(parent.op, ast.Not)
    return is_negated or isinstance(parent, ast.If | ast.IfExp | ast.BoolOp)


def controlled_by(node: ast.AST, source: SourceFile, seen: set[str]) -> Iterator[ast.AST]:
    """Yield the code that a value controls, also by way of a variable or a function's result."""
    statement = next(each for each in source.ancestors(node) if isinstance(each, ast.stmt))
    if isinstance(statement, ast.If):
        for arm in source.arms(statement):
            yield from arm
        return
    yield statement
    scope, names = source.scope_of(statement), set()
    if isinstance(statement, ast.Assign):
        names = {ast.unparse(target) for target in statement.targets} - seen
    elif isinstance(statement, ast.Return) and isinstance(scope, ast.FunctionDef):
        names = {f"{scope.name}()"} - seen
    seen |= names
    for use in source.nodes if names else ():
        if isinstance(use, ast.Call):
            is_use = f"{source.calls[use].name.rpartition('.')[2]}()" in names
        elif isinstance(use, ast.Name) and isinstance(use.ctx, ast.Load):
            is_use = use.id in names and source.scope_of(use) is scope
        else:
            is_read = isinstance(use, ast.Attribute) and isinstance(use.ctx, ast.Load)
            is_use = is_read and ast.unparse(use) in names
        if is_use:
            yield from controlled_by(use, source, seen)


def find_periods(source: SourceFile) -> dict[ast.AST, Period]:
    remainders = [
        node
        for node in source.nodes
        if isinstance(node, ast.BinOp) and is_tested_remainder(node, source.parents.get(node))
    ]
    calls: dict[str, frozenset[Call]] = defaultdict(frozenset)
    nested: set[ast.AST] = set()
    for node in remainders:
        code = list(controlled_by(node, source, set()))
        calls[ast.unparse(node.right)] |= source.calls_in(code)
        controlled = {part for each in code for part in ast.walk(each)}
        if node not in controlled:
            nested |= controlled.intersection(remainders)
    return {
        node: Period(calls[ast.unparse(node.right)], node in nested)
        for node in remainders
        if source.calls.get(node.right) != Call("len")  # type: ignore[call-overload]  # An epoch.
    }


class PeriodicBranches:
    def __init__(self, recorder: Recorder, call_graph: CallGraph) -> None:
        self.recorder, self.call_graph = recorder, call_graph
        self.forced_at_step: int | None = None

    def is_forced(self, period: Period, count: Any, interval: Any) -> bool:
        recorder, steps = self.recorder, self.recorder.counts.steps
        if not (steps and isinstance(count, Integral) and isinstance(interval, Integral)):
            return False
        if recorder.plan.truncation is not Truncation.NORMAL or not recorder.in_top_level_code:
            return False
        previous, period.previous = period.previous, (int(count), steps)
        # A script that resumes from the user's checkpoint counts on from a later step.
        has_resumed = int(count) > steps + 1 and not recorder.plan.files_from
        is_due = count == FORCED_COUNT or (has_resumed and steps == FORCED_COUNT)
        if not is_due or int(interval) <= FORCED_COUNT or steps < STEPS_BEFORE_FORCING:
            return False
        # This tells a count of steps or epochs from a rank, a size or a count of micro-batches.
        counts_steps = previous and previous[0] == int(count) - 1 and previous[1] < steps
        if not (counts_steps or (period.is_nested and self.forced_at_step == steps)):
            return False
        if not period.is_worth_forcing(self.call_graph):
            return False
        self.forced_at_step = steps
        recorder.note("forced a branch")
        return True
