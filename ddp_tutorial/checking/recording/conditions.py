"""Records the values behind the script's decisions: in conditions, and given to a scheduler.

A short run never reaches the early stop or the plateau, but it does reach the tests for them.
"""

import ast
import builtins
import operator
import sys
import threading
from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.optim.optimizer import register_optimizer_step_post_hook

from ddp_tutorial.checking.data_flow import is_comparison, parts_of, site_of
from ddp_tutorial.checking.events import Condition, PlateauStep, Site, UserFiles
from ddp_tutorial.checking.recording.recorder import Recorder
from ddp_tutorial.checking.recording.tensor_summaries import is_readable
from ddp_tutorial.instrumenting.patching import Function, intercept, set_attributes

CONDITION, COMPARISON = "__checked_condition__", "__checked_comparison__"
OPERATORS = {
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "Eq": operator.eq,
    "NotEq": operator.ne,
}
MAX_EVENTS_PER_SITE = 300
MAX_EVENTS_PER_SITE_AND_STEP = 4

rewritten_files: list[str] = []


class ConditionRewriter(ast.NodeTransformer):
    """Create it before any other rewriting and apply it afterwards, to see only the user's code."""

    def __init__(self, tree: ast.AST, filename: str) -> None:
        rewritten_files.append(filename)
        self.sites: dict[ast.AST, Site] = {}
        for node in ast.walk(tree):
            if isinstance(node, ast.If | ast.While):
                for part, _ in parts_of(node.test, True):
                    self.sites[part] = site_of(part, filename)
            elif isinstance(node, ast.Compare) and is_comparison(node):
                self.sites[node] = site_of(node, filename)

    def visit(self, node: ast.AST) -> ast.AST:
        self.generic_visit(node)
        if node not in self.sites or not isinstance(node, ast.expr):
            return node
        site: Any = tuple(self.sites[node])
        hook, arguments = CONDITION, [node]
        if isinstance(node, ast.Compare) and is_comparison(node):
            name = ast.Constant(type(node.ops[0]).__name__)
            hook, arguments = COMPARISON, [node.left, name, node.comparators[0]]
        call = ast.Call(ast.Name(hook, ast.Load()), [ast.Constant(site), *arguments], [])
        return ast.copy_location(call, node)


def as_number(value: object) -> float | None:
    """Return the value of a scalar, without running any of the user's code."""
    if type(value) is torch.Tensor:
        with torch._C.DisableTorchFunction():
            value = value.item() if is_readable(value) and value.numel() == 1 else None
    elif isinstance(value, np.generic | np.ndarray):
        value = value.item() if value.size == 1 else None
    if isinstance(value, int) and value.bit_length() < 64:
        return int(value)
    return float(value) if isinstance(value, float) else None


class ConditionHooks:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.events_at: Counter[Hashable] = Counter()
        self.forwards_at_last_step = 0
        self.reported_files = 0
        set_attributes(builtins, **{CONDITION: self.condition, COMPARISON: self.comparison})
        intercept(ReduceLROnPlateau, "step")(self.plateau_step)
        register_optimizer_step_post_hook(self.after_step)

    def after_step(self, *call: object) -> None:
        self.forwards_at_last_step = self.recorder.counts.forwards

    def should_record(self, site: Hashable) -> bool:
        recorder = self.recorder
        if not recorder.counts.backwards or not recorder.in_top_level_code:
            return False
        this_step = site, recorder.counts.steps
        if (
            self.events_at[site] >= MAX_EVENTS_PER_SITE
            or self.events_at[this_step] >= MAX_EVENTS_PER_SITE_AND_STEP
            or threading.current_thread() is not threading.main_thread()
        ):
            return False
        self.events_at.update([site, this_step])
        if self.reported_files < len(rewritten_files):
            self.reported_files = len(rewritten_files)
            recorder.write(UserFiles(list(rewritten_files)))
        return True

    def condition(self, site: tuple, value: Any) -> Any:
        if self.should_record(site):
            self.record(site, value, None, None)
        return value

    def comparison(self, site: tuple, left: Any, name: str, right: Any) -> Any:
        result = OPERATORS[name](left, right)
        if self.should_record(site):
            self.record(site, result, left, right)
        return result

    def record(self, site: tuple, result: object, left: object, right: object) -> None:
        recorder = self.recorder
        outcome = False if result is None else as_number(result)
        recorder.write(
            Condition(
                site=Site(*site),
                stack=recorder.stack(sys._getframe(2)),
                steps=recorder.counts.steps,
                outcome=None if outcome is None else bool(outcome),
                operands=(as_number(left), as_number(right)),
                loops=tuple(loop.location for loop in recorder.iterations),
                follows_forward=recorder.counts.forwards > self.forwards_at_last_step,
            )
        )

    def plateau_step(
        self, original: Function, scheduler: Any, metrics: Any, *args: Any, **kwargs: Any
    ) -> Any:
        recorder, value = self.recorder, as_number(metrics)
        if value is not None and self.should_record(recorder.current_location()):
            recorder.write(PlateauStep(recorder.stack(), recorder.counts.steps, value))
        return original(scheduler, metrics, *args, **kwargs)
