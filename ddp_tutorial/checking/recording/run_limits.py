"""Reads what would end the real run: its loops' exit conditions, or a trainer's settings."""

import ast
import linecache
import math
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from types import CodeType, FrameType
from typing import Any

from ddp_tutorial.checking.events import LoopRun, TrainerPlan
from ddp_tutorial.instrumenting.wording import Location

ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
LIMIT_TESTS = (*ORDERINGS, ast.Eq, ast.NotEq)
# An expression of these nodes calls no function, so it can be evaluated once more.
ARITHMETIC = (
    ast.Name,
    ast.Attribute,
    ast.Subscript,
    ast.Constant,
    ast.BinOp,
    ast.operator,
    ast.Load,
)
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
CLEAN_EXITS = {f"{name}({code})" for name in ("exit", "quit", "sys.exit") for code in ("", "0")}


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


@cache
def nodes_of(file: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except SyntaxError:  # The file has changed since it was loaded.
        return []


@cache
def find_loop(location: Location) -> ast.For | ast.While | None:
    loops = (node for node in nodes_of(location.file) if isinstance(node, ast.For | ast.While))
    return next((loop for loop in loops if loop.lineno == location.line), None)


def is_under_comparison(location: Location) -> bool:
    """Whether the line is in a branch such as `if step < warmup_steps`, which may change later."""
    return any(
        isinstance(node, ast.If)
        and node.lineno <= location.line <= (node.end_lineno or 0)
        and any(isinstance(part, ORDERINGS) for part in ast.walk(node.test))
        for node in nodes_of(location.file)
    )


def exit_conditions(
    node: ast.AST, tests: tuple[ast.expr, ...] = (), in_inner_loop: bool = False
) -> Iterator[tuple[ast.expr, ...]]:
    """Yield the tests that guard each statement that leaves the loop `node`."""
    for child in ast.iter_child_nodes(node):
        is_exit = isinstance(child, ast.Call) and ast.unparse(child) in CLEAN_EXITS
        is_break = isinstance(child, ast.Break) and not in_inner_loop
        if is_exit or is_break or isinstance(child, ast.Return):
            yield tests
        elif not isinstance(child, SCOPES):
            guards = (*tests, child.test) if isinstance(child, ast.If) else tests
            is_loop = isinstance(child, ast.For | ast.While)
            yield from exit_conditions(child, guards, in_inner_loop or is_loop)


def compile_distance(tests: tuple[ast.expr, ...]) -> CodeType | None:
    """Turn the single test `step >= max_steps` into `step - max_steps`."""
    match tests:
        case [ast.Compare(left, [operator], [right])] if isinstance(operator, LIMIT_TESTS):
            difference = ast.BinOp(left, ast.Sub(), right)
            if all(isinstance(part, ARITHMETIC) for part in ast.walk(difference)):
                return compile(ast.unparse(difference), "<exit condition>", "eval")
    return None


@cache
def distances_to_exits(loop: ast.For | ast.While) -> list[CodeType | None]:
    conditions = list(exit_conditions(loop))
    if isinstance(loop, ast.While) and not isinstance(loop.test, ast.Constant):
        conditions.append((loop.test,))
    return [compile_distance(tests) for tests in conditions]


def evaluate(code: CodeType | None, frame: FrameType | None) -> float | None:
    if code is None or frame is None:
        return None
    try:
        value = eval(code, frame.f_globals, frame.f_locals)
    except Exception:  # A variable may not be assigned yet.
        return None
    return abs(value) if type(value) in (int, float) else None


def read_exits(loop_runs: Iterable[LoopRun]) -> dict[Location, list[float | None]]:
    """For each way out of each running loop, return how far its counter is from its limit."""
    exits = {}
    for location, _ in loop_runs:
        loop = find_loop(location)
        if loop and (distances := distances_to_exits(loop)):
            lines = range(loop.lineno, (loop.end_lineno or 0) + 1)
            in_file = (frame for frame in frames() if frame.f_code.co_filename == location.file)
            frame = next((frame for frame in in_file if frame.f_lineno in lines), None)
            exits[location] = [evaluate(code, frame) for code in distances]
    return exits


def trainer_plan(scheduler: Any) -> TrainerPlan | None:
    """Ask the library whose loop is running, if any, how long it means to train."""
    for frame in frames():
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        try:
            if (module, function) == ("ddp_tutorial.training.fitting", "fit"):
                epochs = frame.f_locals["epochs"]
                return TrainerPlan(epochs * len(frame.f_locals["batches"]), epochs)
            if (module, function) == ("transformers.trainer", "train"):
                return transformers_plan(frame.f_locals["self"])
            if module.endswith(".trainer.trainer") and "lightning" in module and function == "fit":
                return lightning_plan(frame.f_locals["self"], scheduler)
        except (AttributeError, KeyError):  # Another version of the library.
            return None
    return None


def transformers_plan(trainer: Any) -> TrainerPlan:
    callbacks = trainer.callback_handler.callbacks
    # Any callback can stop the run, but of the library's own only this one does.
    may_end_early = any(
        not cls.__module__.startswith("transformers.") or cls.__name__ == "EarlyStoppingCallback"
        for cls in map(type, callbacks)
    )
    epochs = 1 if trainer.args.max_steps > 0 else trainer.state.num_train_epochs
    return TrainerPlan(trainer.state.max_steps, epochs, may_end_early)


def lightning_plan(trainer: Any, scheduler: Any) -> TrainerPlan | None:
    updates = trainer.estimated_stepping_batches
    if not 0 < updates < math.inf:
        return None
    has_timer = any(type(callback).__name__ == "Timer" for callback in trainer.callbacks)
    may_end_early = bool(trainer.early_stopping_callbacks) or has_timer
    if updates == trainer.max_steps:
        return TrainerPlan(updates, 1, may_end_early)
    is_stepped_per_epoch = trainer.lightning_module.automatic_optimization and any(
        config.scheduler is scheduler and (config.interval, config.frequency) == ("epoch", 1)
        for config in trainer.lr_scheduler_configs
    )
    return TrainerPlan(updates, trainer.max_epochs, may_end_early, is_stepped_per_epoch)
