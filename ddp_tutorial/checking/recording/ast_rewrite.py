"""Rewrites the AST of the user's files as they are loaded, so that their loops can be truncated.

Line numbers stay the same, and no file on disk changes.
"""

import ast
import builtins
import re
import runpy
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from ddp_tutorial.checking.patching import Function, intercept, set_attributes
from ddp_tutorial.checking.recording.conditions import ConditionRewriter

LOOP, REMAINDER = "__checked_loop__", "__checked_remainder__"
PERIODIC_TASK = re.compile(r"save|ckpt|checkpoint|snapshot|eval|valid|val_|test", re.IGNORECASE)
COLLECTIVE_OR_LOGGING = re.compile(r"all_reduce|reduce_|barrier|gather|broadcast|\blog(_\w+)?$")
DEVICE_CHECK = re.compile(r"\.is_cuda|\.device\b|get_device\(")
TRAINING_STEP_CALL = re.compile(r"\b(step|backward|zero_grad|no_sync)$")
NOT_A_COUNTER = re.compile(r"rank|size|len\(|shape", re.IGNORECASE)
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


def descendants(node: ast.AST, skip_inside: tuple[type, ...]) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, skip_inside):
            yield from descendants(child, skip_inside)


def remainders_in(node: ast.AST) -> Iterator[ast.BinOp]:
    """Yield each `a % b` that is compared with zero or used as a condition."""
    for part in ast.walk(node):
        tested = None
        if isinstance(part, ast.Compare) and ast.unparse(part.comparators[0]) == "0":
            tested = part.left
        elif isinstance(part, ast.UnaryOp) and isinstance(part.op, ast.Not):
            tested = part.operand
        elif isinstance(part, ast.If):
            tested = part.test
        is_remainder = isinstance(tested, ast.BinOp) and isinstance(tested.op, ast.Mod)
        if is_remainder and not NOT_A_COUNTER.search(ast.unparse(tested.left)):  # type: ignore[union-attr]
            yield tested  # type: ignore[misc]


def periodic_task_intervals(tree: ast.AST) -> set[str]:
    """Return each `b` in `if a % b == 0` that sets how often to save, evaluate or log."""
    divisors = {ast.unparse(remainder.right) for remainder in remainders_in(tree)}
    periodic, others = set(filter(PERIODIC_TASK.search, divisors)), set()
    for branch in ast.walk(tree):
        if isinstance(branch, ast.If):
            intervals = {ast.unparse(remainder.right) for remainder in remainders_in(branch.test)}
            calls = [ast.unparse(call.func) for call in ast.walk(branch) if type(call) is ast.Call]
            if any(map(TRAINING_STEP_CALL.search, calls)):
                others |= intervals
            elif any(
                PERIODIC_TASK.search(name) or COLLECTIVE_OR_LOGGING.search(name) for name in calls
            ):
                periodic |= intervals
    return {interval for interval in periodic - others if "acc" not in interval.lower()}


def call(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(args), [])


class Rewriter(ast.NodeTransformer):
    def __init__(self, tree: ast.AST, filename: str) -> None:
        self.filename = filename
        intervals = periodic_task_intervals(tree)
        # Rewrite all uses of an interval together, so that the ranks' branches stay consistent.
        self.periodic = {r for r in remainders_in(tree) if ast.unparse(r.right) in intervals}

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if node not in self.periodic:
            return node
        return ast.copy_location(call(REMAINDER, node.left, node.right), node)

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        """Drop assertions about a tensor's device, because tensors really are on the CPU."""
        if DEVICE_CHECK.search(ast.unparse(node.test)):
            return ast.copy_location(ast.Pass(), node)
        return self.generic_visit(node)

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        if not contains_yield(node):
            node.iter = self.wrap_iterable(node.iter, node)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        """Turn `while` into a `for` over an endless iterator, which can then be truncated."""
        self.generic_visit(node)
        if contains_yield(node) or node.orelse:
            return node
        test = ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], [])
        body = [ast.copy_location(test, node.test), *node.body]
        iterations = self.wrap_iterable(ast.copy_location(ast.Constant(...), node.test), node)
        return ast.copy_location(
            ast.For(ast.Name("__iteration__", ast.Store()), iterations, body, []), node
        )

    def wrap_iterable(self, items: ast.expr, loop: ast.For | ast.While) -> ast.expr:
        may_end_early = (
            isinstance(loop, ast.While)
            or any(
                type(part) is ast.Break for part in descendants(loop, (*SCOPES, ast.For, ast.While))
            )
            or any(type(part) is ast.Return for part in descendants(loop, SCOPES))
        )
        arguments = (
            ast.Constant(self.filename),
            ast.Constant(loop.lineno),
            ast.Constant(may_end_early),
        )
        return ast.copy_location(call(LOOP, items, *arguments), items)


def contains_yield(loop: ast.AST) -> bool:
    """A loop that yields produces data. Only the loop that consumes the data is truncated."""
    return any(isinstance(part, ast.Yield | ast.YieldFrom) for part in descendants(loop, SCOPES))


def compile_for_checking(source: str | bytes, filename: str) -> CodeType:
    tree = compile(source, filename, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    conditions = ConditionRewriter(tree, filename)
    tree = Rewriter(tree, filename).visit(tree)
    tree = ast.fix_missing_locations(conditions.visit(tree))
    return compile(tree, filename, "exec", dont_inherit=True)


def rewrite_user_files(
    is_user_file: Callable[[str], bool], loop: Function, remainder: Function
) -> None:
    set_attributes(builtins, **{LOOP: loop, REMAINDER: remainder})
    set_attributes(runpy, compile=lambda source, name, mode: compile_for_checking(source, name))

    @intercept(SourceFileLoader, "get_code")
    def get_code(original: Function, loader: SourceFileLoader, name: str) -> Any:
        if not is_user_file(loader.path):
            return original(loader, name)
        return compile_for_checking(loader.get_data(loader.path), loader.path)
