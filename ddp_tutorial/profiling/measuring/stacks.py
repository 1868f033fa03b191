"""Call stacks, and what the source code says about how two of them are related."""

import ast
import linecache
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType, FrameType

from ddp_tutorial.instrumenting.wording import Location

Stack = tuple[tuple[CodeType, int], ...]  # Each frame's code and line, outermost first.
LOOPS = (ast.For, ast.While)
FUNCTIONS = (ast.FunctionDef, ast.Module)
VARIABLES = (ast.Name, ast.Attribute)


def capture(frame: FrameType | None) -> Stack:
    frames = []
    while frame:
        frames.append((frame.f_code, frame.f_lineno or 0))
        frame = frame.f_back
    return tuple(reversed(frames))


def user_line(stack: Stack, is_user_file: Callable[[str], bool]) -> Location | None:
    for code, line in reversed(stack):
        if is_user_file(code.co_filename):
            return Location(code.co_filename, line)
    return None


def fork_depth(stack: Stack, other: Stack) -> int | None:
    """Return the depth of the function in which the two stacks are at different statements."""
    for depth, ((code, line), (other_code, other_line)) in enumerate(zip(stack, other)):
        if code is not other_code:
            return None
        if line != other_line and line not in lines_of_statement(code.co_filename, other_line):
            return depth
    return None


def feeds(stack: Stack, consumer: Stack, *, arguments_only: bool) -> bool:
    """Whether the statement that `stack` is in computes something for the one `consumer` is in."""
    depth = fork_depth(stack, consumer)
    if depth is None:
        return False
    code, line = consumer[depth]
    return stack[depth][1] in lines_feeding(code.co_filename, line, arguments_only)


def is_side_effect(stack: Stack, depth: int) -> bool:
    """Whether the frame at this depth is at a statement that its return value does not need."""
    code, line = stack[depth]
    needed = lines_returning(code.co_filename, line)
    return bool(needed) and line not in needed


@cache
def parse(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # The file has been edited since it was imported.
        return ast.parse("")


def header_of(statement: ast.AST) -> list[ast.AST]:
    """Return a statement's expressions, without the statements that are nested in it."""
    nested = ast.stmt | ast.ExceptHandler | ast.match_case
    children = [node for node in ast.iter_child_nodes(statement) if not isinstance(node, nested)]
    return [node for child in children for node in ast.walk(child)]


def lines_of(statement: ast.stmt) -> range:
    if not hasattr(statement, "body"):
        return range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)
    ends = [getattr(node, "end_lineno", 0) for node in header_of(statement)]
    return range(statement.lineno, max([statement.lineno, *ends]) + 1)


@cache
def statements_around(file: str, line: int) -> list[ast.stmt]:
    """Return the statements that contain the line, outermost first."""
    return [
        node
        for node in ast.walk(parse(file))
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
    ]


@cache
def lines_of_statement(file: str, line: int) -> range:
    statements = statements_around(file, line)
    return lines_of(statements[-1]) if statements else range(line, line + 1)


def names_read(nodes: list[ast.AST]) -> set[str]:
    """Return names such as `self.batch`, together with the `self` that they start with."""
    return {
        ast.unparse(node)
        for node in nodes
        if isinstance(node, VARIABLES) and isinstance(node.ctx, ast.Load)
    }


def names_written(nodes: list[ast.AST]) -> Iterator[str]:
    """Yield the `batch` of `batch = ...`, `batch[i] = sample` and `batch.append(sample)`."""
    for node in nodes:
        if isinstance(node, VARIABLES) and isinstance(node.ctx, ast.Store):
            yield ast.unparse(node)
        elif (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)) or (
            isinstance(node, ast.Attribute) and node.attr in ("append", "extend", "copy_")
        ):
            container = node.value
            while isinstance(container, ast.Subscript):
                container = container.value
            yield ast.unparse(container)


@cache
def lines_returning(file: str, line: int) -> set[int]:
    """Return the lines that compute the return value of the function that contains this line."""
    functions = [
        each for each in statements_around(file, line) if isinstance(each, ast.FunctionDef)
    ]
    nodes = ast.walk(functions[-1]) if functions else ()
    lines = set[int]()
    for node in nodes:
        if isinstance(node, ast.Return) and node.value:
            lines.update(lines_of(node), lines_feeding(file, node.lineno, False))
    return lines


@cache
def lines_feeding(file: str, line: int, arguments_only: bool) -> set[int]:
    """Return the lines of the same loop whose values reach this line, by way of any variables."""
    statements = statements_around(file, line)
    if not statements:
        return set()
    scope: ast.AST = parse(file)
    for statement in statements:
        if isinstance(statement, ast.FunctionDef) or (
            isinstance(statement, LOOPS) and isinstance(scope, FUNCTIONS)
        ):
            scope = statement
    used = header_of(statements[-1])
    if arguments_only:
        calls = [node for node in used if isinstance(node, ast.Call)]
        arguments = [argument for call in calls for argument in (*call.args, *call.keywords)]
        used = [node for argument in arguments for node in ast.walk(argument)]
    needed, lines = names_read(used), set[int]()
    remaining = {node: header_of(node) for node in ast.walk(scope) if isinstance(node, ast.stmt)}
    while found := [
        statement
        for statement, nodes in remaining.items()
        if needed.intersection(names_written(nodes))
    ]:
        for statement in found:
            needed |= names_read(remaining.pop(statement))
            lines.update(lines_of(statement))
    return lines
