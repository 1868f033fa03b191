"""Records which way each `if` went that guards a collective, a save or an exit from a loop."""

import ast
from collections import Counter
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch

from ddp_tutorial.checking.events import BranchTested, Effect
from ddp_tutorial.checking.recording.effects import (
    LOOPS,
    SCOPES,
    Call,
    CallGraph,
    SourceFile,
    descendants,
)
from ddp_tutorial.checking.recording.recorder import Recorder
from ddp_tutorial.checking.recording.tensor_summaries import is_readable
from ddp_tutorial.instrumenting.wording import Location

MAX_RECORDED_TESTS = 8  # For each branch, and each number of its conditions that held.
RECORDED_EFFECTS = Effect.COLLECTIVE | Effect.SAVE | Effect.EXIT | Effect.SKIP


@dataclass
class Branch:
    """One `if`. Its pairs describe the code that runs if the test is true, and if it is false."""

    location: Location
    loop: Location | None  # The loop that a `break` in it would leave.
    calls: list[frozenset[Call]]
    jumps: list[Effect]
    reads_loop_state: tuple[bool, ...]  # For each condition.
    compared: list[tuple[int, float]] = field(default_factory=list)
    recorded: Counter[int] = field(default_factory=Counter)


def conditions_of(test: ast.expr) -> list[ast.expr]:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return [condition for value in test.values for condition in conditions_of(value)]
    return [test]


def jumps_in(code: list[ast.stmt]) -> Effect:
    block, jumps = ast.Module(code, []), Effect(0)
    in_this_loop = {type(node) for node in descendants(block, SCOPES + LOOPS)}
    if ast.Break in in_this_loop or ast.Return in map(type, descendants(block, SCOPES)):
        jumps |= Effect.EXIT
    if ast.Continue in in_this_loop:
        jumps |= Effect.SKIP
    return jumps


def find_branches(source: SourceFile) -> dict[ast.AST, Branch]:
    def variable(node: ast.AST) -> object:
        if isinstance(node, ast.Name):
            return source.scope_of(node), node.id
        return node.attr if isinstance(node, ast.Attribute) else None

    def is_updated(node: ast.AST) -> bool:
        """Whether this is an assignment that may run again and again during training."""
        if not isinstance(getattr(node, "ctx", None), ast.Store):
            return False
        return isinstance(source.parents[node], ast.AugAssign) or bool(source.loop_around(node))

    loop_state = {variable(node) for node in source.nodes if is_updated(node)} - {None}
    branches: dict[ast.AST, Branch] = {}
    for node in source.nodes:
        if not isinstance(node, ast.If):
            continue
        arms, loop = source.arms(node), source.loop_around(node)
        calls = [source.calls_in(arm) for arm in arms]
        jumps = [jumps_in(arm) if loop else Effect(0) for arm in (node.body, node.orelse)]
        if any(calls) or any(jumps):
            reads_loop_state = tuple(
                any(variable(part) in loop_state for part in ast.walk(condition))
                for condition in conditions_of(node.test)
            )
            loop_location = Location(source.filename, loop.lineno) if loop else None
            location = Location(source.filename, node.lineno)
            branches[node] = Branch(location, loop_location, calls, jumps, reads_loop_state)
    return branches


class BranchHooks:
    def __init__(self, recorder: Recorder, call_graph: CallGraph) -> None:
        self.recorder, self.call_graph = recorder, call_graph

    def effects_of(self, branch: Branch) -> list[Effect]:
        """Return the effects of the two arms, or nothing if this test is of no interest."""
        if not (self.recorder.counts.backwards and self.recorder.in_top_level_code):
            return []
        effects = [
            (self.call_graph.effects_of(calls) | jumps) & RECORDED_EFFECTS
            for calls, jumps in zip(branch.calls, branch.jumps)
        ]
        return effects if any(effects) else []

    def record_operand(self, branch: Branch, condition: int, value: Any) -> None:
        if not self.effects_of(branch):
            return
        with torch._C.DisableTorchFunction():
            if torch.is_tensor(value) and is_readable(value) and value.numel() == 1:
                value = value.item()
        if isinstance(value, Real) and not abs(value) > 1e300:  # type: ignore[operator]
            branch.compared.append((condition, float(value)))

    def record_condition(self, branch: Branch, condition: int, holds: bool) -> None:
        held = condition + holds
        if holds and held < len(branch.reads_loop_state):
            return
        compared, branch.compared = branch.compared, []
        if branch.recorded[held] >= MAX_RECORDED_TESTS or not (effects := self.effects_of(branch)):
            return
        branch.recorded[held] += 1
        self.recorder.write(
            BranchTested(
                location=branch.location,
                loop=branch.loop,
                effects=effects,
                reads_loop_state=branch.reads_loop_state,
                held=held,
                compared=compared,
                running_loops=[loop_run.location for loop_run in self.recorder.iterations],
                steps=self.recorder.counts.steps,
            )
        )
