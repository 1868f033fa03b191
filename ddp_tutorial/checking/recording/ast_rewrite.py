"""Rewrites the AST of the user's files as they are loaded, so that their loops can be truncated.

Line numbers stay the same, and no file on disk changes.
"""

import ast
import builtins
import runpy
from collections.abc import Iterable
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from ddp_tutorial.checking.recording.branches import (
    Branch,
    BranchHooks,
    conditions_of,
    find_branches,
)
from ddp_tutorial.checking.recording.conditions import ConditionRewriter
from ddp_tutorial.checking.recording.effects import (
    LOOPS,
    SCOPES,
    CallGraph,
    SourceFile,
    contains_yield,
    descendants,
)
from ddp_tutorial.checking.recording.loops import LoopHooks
from ddp_tutorial.checking.recording.periodic import Period, PeriodicBranches, find_periods
from ddp_tutorial.instrumenting.patching import Function, intercept, set_attributes

RUNTIME = "__checker__"
DEVICE_ATTRIBUTES = ("is_cuda", "device", "get_device")
BYTECODE_COMPILERS = ("numba.",)


class Runtime:
    """What the rewritten code calls. It is a builtin, so every file can see it."""

    def __init__(self, loops: LoopHooks) -> None:
        self.loop = loops.wrap_iterable
        self.call_graph = CallGraph()
        self.periodic_branches = PeriodicBranches(loops.recorder, self.call_graph)
        self.branch_hooks = BranchHooks(loops.recorder, self.call_graph)
        # A function that was pickled by value in another process has keys that are not here.
        self.periods: dict[str, Period] = {}
        self.branches: dict[str, Branch] = {}

    def remainder(self, key: str, count: Any, interval: Any) -> Any:
        period = self.periods.get(key)
        if period and self.periodic_branches.is_forced(period, count, interval):
            return 0
        return count % interval

    def operand(self, key: str, condition: int, value: Any) -> Any:
        if branch := self.branches.get(key):
            self.branch_hooks.record_operand(branch, condition, value)
        return value

    def condition(self, key: str, condition: int, value: Any) -> bool:
        holds = bool(value)
        if branch := self.branches.get(key):
            self.branch_hooks.record_condition(branch, condition, holds)
        return holds


def call(method: str, where: ast.expr, *args: Any) -> ast.expr:
    function = ast.Attribute(ast.Name(RUNTIME, ast.Load()), method, ast.Load())
    arguments = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in args]
    return ast.copy_location(ast.Call(function, arguments, []), where)


def all_of(conditions: list[ast.expr], where: ast.expr) -> ast.expr:
    if len(conditions) == 1:
        return conditions[0]
    joined = ast.BoolOp(ast.And(), conditions) if conditions else ast.Constant(True)
    return ast.copy_location(joined, where)


def without_device_checks(test: ast.expr) -> ast.expr:
    """Drop the conditions about a tensor's device, because tensors really are on the CPU."""
    conditions = conditions_of(test)
    kept = [
        condition
        for condition in conditions
        if not any(getattr(part, "attr", "") in DEVICE_ATTRIBUTES for part in ast.walk(condition))
    ]
    return test if kept == conditions else all_of(kept, test)


class Rewriter(ast.NodeTransformer):
    def __init__(self, source: SourceFile, runtime: Runtime) -> None:
        self.source, self.runtime = source, runtime
        self.periods, self.branches = find_periods(source), find_branches(source)
        self.left_alone: list[ast.AST] = []  # Numba cannot compile a call to a hook.

    def key_of(self, node: ast.expr | ast.stmt) -> str:
        return f"{self.source.filename}:{node.lineno}:{node.col_offset}"

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        names = [self.source.full_name(getattr(each, "func", each)) for each in node.decorator_list]
        if any(name.startswith(BYTECODE_COMPILERS) for name in names):
            self.left_alone += ast.walk(node)
            return node
        return self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if node not in self.periods:
            return node
        self.runtime.periods[self.key_of(node)] = self.periods[node]
        return call("remainder", node, self.key_of(node), node.left, node.right)

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        node.test = without_device_checks(node.test)
        return self.generic_visit(node)

    def visit_If(self, node: ast.If) -> ast.AST:
        self.generic_visit(node)
        if node not in self.branches:
            return node
        key, conditions = self.key_of(node), []
        self.runtime.branches[key] = self.branches[node]
        for number, condition in enumerate(conditions_of(node.test)):
            for part in [each for each in ast.walk(condition) if isinstance(each, ast.Compare)]:
                part.left, *part.comparators = (
                    each
                    if type(each) is ast.Constant and not isinstance(each.value, int | float)
                    else call("operand", each, key, number, each)
                    for each in (part.left, *part.comparators)
                )
            conditions.append(call("condition", condition, key, number, condition))
        node.test = all_of(conditions, node.test)
        return node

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
        exits: list[ast.AST] = [
            *(part for part in descendants(loop, SCOPES + LOOPS) if type(part) is ast.Break),
            *(part for part in descendants(loop, SCOPES) if type(part) is ast.Return),
        ]
        is_while = isinstance(loop, ast.While)
        exits_are_recorded = not is_while and self.are_in_branches_of(loop, exits)
        may_end_early = is_while or bool(exits)
        location = self.source.filename, loop.lineno
        return call("loop", items, items, *location, may_end_early, exits_are_recorded)

    def are_in_branches_of(self, loop: ast.AST, exits: Iterable[ast.AST]) -> bool:
        """Whether each exit is under an `if` that every iteration of the loop tests."""
        parents = self.source.parents
        return all(
            isinstance(parents.get(each), ast.If) and parents[parents[each]] is loop
            for each in exits
        )


def compile_for_checking(text: str | bytes, filename: str, runtime: Runtime) -> CodeType:
    tree: Any = compile(text, filename, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    source = SourceFile(tree, filename)
    runtime.call_graph.add(source)
    conditions = ConditionRewriter(tree, filename)
    rewriter = Rewriter(source, runtime)
    tree = rewriter.visit(tree)
    for node in rewriter.left_alone:
        conditions.sites.pop(node, None)
    tree = ast.fix_missing_locations(conditions.visit(tree))
    return compile(tree, filename, "exec", dont_inherit=True)


def rewrite_user_files(loops: LoopHooks) -> None:
    runtime = Runtime(loops)
    set_attributes(builtins, **{RUNTIME: runtime})
    set_attributes(runpy, compile=lambda text, name, _: compile_for_checking(text, name, runtime))

    @intercept(SourceFileLoader, "get_code")
    def get_code(original: Function, loader: SourceFileLoader, name: str) -> Any:
        if not loops.recorder.is_user_file(loader.path):
            return original(loader, name)
        return compile_for_checking(loader.get_data(loader.path), loader.path, runtime)
