"""Reads the user's source to find what guards a statement, and which comparisons feed a guard.

It follows variables, attributes, arguments and return values. It ignores the order of statements,
so a rule must confirm what it finds against the recorded run.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ddp_tutorial.checking.events import Site

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
COMPARISONS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq)
# These are the names of library functions. The user's own are judged by what they call.
COLLECTIVE = re.compile(r"broadcast(?!_t|_s)|bcast|all_?reduce|^reduce|gather|recv|check_trigger")
CLOCK = re.compile(r"(time|monotonic|perf_counter)(_ns)?|now|utcnow|default_timer")
CONVERSIONS = {"bool", "int", "float", "item", "tensor", "as_tensor", "to", "cpu", "cuda", "detach"}
ARITHMETIC = {"min", "max", "abs", "any", "all", "sum", "round", "zeros", "ones"}
MAX_DEPTH = 40


class Variable(NamedTuple):
    """`owner` is a name's scope, the class of `self.name`, or None for any object's attribute."""

    owner: ast.AST | None
    name: str


class Definition(NamedTuple):
    value: ast.expr
    position: int | None = None  # Set if the value is a tuple that is unpacked.


@dataclass
class Sources:
    """What a condition depends on."""

    comparisons: list[ast.Compare] = field(default_factory=list)
    is_communicated: bool = False  # It comes from a collective.
    is_unknown: bool = False  # It comes from a signal, or from a library that may communicate.

    def add(self, other: "Sources") -> None:
        self.comparisons = list(dict.fromkeys(self.comparisons + other.comparisons))
        self.is_communicated |= other.is_communicated
        self.is_unknown |= other.is_unknown


def site_of(node: ast.expr, file: str) -> Site:
    return Site(file, node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0)


def is_comparison(node: ast.Compare) -> bool:
    return len(node.ops) == 1 and isinstance(node.ops[0], COMPARISONS)


def parts_of(test: ast.expr, wanted: bool | None) -> Iterator[tuple[ast.expr, bool | None]]:
    """Split a test at `and`, `or` and `not`, and give each part's value if `wanted` implies one."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from parts_of(test.operand, None if wanted is None else not wanted)
    elif isinstance(test, ast.BoolOp):
        is_implied = wanted == isinstance(test.op, ast.And)
        for value in test.values:
            yield from parts_of(value, wanted if is_implied else None)
    elif not isinstance(test, ast.Constant):
        yield test, wanted


def called_name(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def calls_in(node: ast.AST) -> Iterator[ast.Call]:
    return (part for part in ast.walk(node) if isinstance(part, ast.Call))


def is_jump(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Continue | ast.Return)


class Program:
    """The user's files, indexed."""

    def __init__(self, files: Iterable[str]) -> None:
        self.parents: dict[ast.AST, ast.AST] = {}
        self.files: dict[ast.AST, str] = {}
        for file in files:
            with suppress(OSError, SyntaxError, ValueError):  # The script may have generated it.
                tree = ast.parse(Path(file).read_bytes())
                self.files[tree] = file
                for node in ast.walk(tree):
                    self.parents |= dict.fromkeys(ast.iter_child_nodes(node), node)

        self.functions: dict[str, list[ast.FunctionDef | ast.AsyncFunctionDef]] = defaultdict(list)
        self.calls: dict[str, list[ast.Call]] = defaultdict(list)
        self.returns: dict[ast.AST, list[ast.expr]] = defaultdict(list)
        self.locals: set[Variable] = set()
        outer_names = set()
        for node in self.parents:
            if isinstance(node, FUNCTIONS):
                self.functions[node.name].append(node)
            elif isinstance(node, ast.Call):
                self.calls[called_name(node)].append(node)
            elif isinstance(node, ast.Return) and node.value:
                self.returns[self.scopes(node)[0]].append(node.value)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self.locals.add(Variable(self.scopes(node)[0], node.id))
            elif isinstance(node, ast.arg):
                self.locals.add(Variable(self.scopes(node)[0], node.arg))
            elif isinstance(node, ast.Global | ast.Nonlocal):
                outer_names |= {Variable(self.scopes(node)[0], name) for name in node.names}
        self.locals -= outer_names

        self.assignments: dict[str, list[tuple[Variable, Definition]]] = defaultdict(list)
        for node in self.parents:
            if isinstance(node, ast.Assign):
                for target in node.targets:
                    self.define(target, Definition(node.value))
            elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value:
                self.define(node.target, Definition(node.value))
            elif isinstance(node, FUNCTIONS):
                self.define_parameters(node)

        self.signal_handlers = {
            getattr(call.args[-1], "attr", None) or getattr(call.args[-1], "id", None)
            for call in self.calls.get("signal", [])
            if call.args
        } - {None}
        self.communicating = self.callers_of(set(filter(COLLECTIVE.search, self.calls)))
        self.sent = {  # The variables that a collective may change in place.
            variable
            for name in self.communicating
            for call in self.calls[name]
            for argument in [*call.args, *(keyword.value for keyword in call.keywords)]
            if (variable := self.variable(argument))
            and (name not in self.functions or self.may_be_mutable(variable))
        }

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def scopes(self, node: ast.AST) -> list[ast.AST]:
        """The functions around a node, innermost first, and then its module."""
        kinds = (*FUNCTIONS, ast.Lambda, ast.Module)
        return [parent for parent in self.ancestors(node) if isinstance(parent, kinds)]

    def file(self, node: ast.AST) -> str:
        return self.files[self.scopes(node)[-1]]

    def site(self, node: ast.expr) -> Site:
        return site_of(node, self.file(node))

    def variable(self, node: ast.AST) -> Variable | None:
        if isinstance(node, ast.Name):
            candidates = [Variable(scope, node.id) for scope in self.scopes(node)]
            return next((each for each in candidates if each in self.locals), candidates[-1])
        if isinstance(node, ast.Attribute):
            classes = [each for each in self.ancestors(node) if isinstance(each, ast.ClassDef)]
            is_own = classes and self.is_receiver(node.value)
            return Variable(classes[0] if is_own else None, f".{node.attr}")
        if isinstance(node, ast.Subscript):
            if isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str):
                return Variable(None, f"[{node.slice.value}]")
            return self.variable(node.value)
        return None

    def is_receiver(self, node: ast.expr) -> bool:
        """Whether the node is a method's first parameter."""
        return isinstance(node, ast.Name) and any(
            self.is_method(scope) and [node.id] == [each.arg for each in scope.args.args[:1]]
            for scope in self.scopes(node)
            if isinstance(scope, FUNCTIONS)
        )

    def is_method(self, function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
        is_static = "staticmethod" in map(ast.unparse, function.decorator_list)
        return isinstance(self.parents[function], ast.ClassDef) and not is_static

    def define(self, target: ast.expr, definition: Definition) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            for position, element in enumerate(target.elts):
                self.define(element, Definition(definition.value, position))
        elif variable := self.variable(target):
            self.assignments[variable.name].append((variable, unpack(definition)))

    def define_parameters(self, function: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        parameters = [each.arg for each in [*function.args.posonlyargs, *function.args.args]]
        parameters = parameters[1:] if self.is_method(function) else parameters
        for call in self.calls.get(function.name, []):
            keywords = [(keyword.arg, keyword.value) for keyword in call.keywords if keyword.arg]
            for name, value in [*zip(parameters, call.args), *keywords]:
                self.assignments[name].append((Variable(function, name), Definition(value)))

    def definitions(self, variable: Variable) -> list[Definition]:
        return [
            definition
            for target, definition in self.assignments.get(variable.name, [])
            if target.owner is variable.owner or target.owner is None or variable.owner is None
        ]

    def may_be_mutable(self, variable: Variable) -> bool:
        return any(
            isinstance(value, ast.List)
            or (isinstance(value, ast.Call) and called_name(value) not in self.functions)
            for value, _ in self.definitions(variable)
        )

    def callers_of(self, names: set[str]) -> set[str]:
        """Return these library functions, and the user's functions that lead to a call of them."""
        pending = [
            name
            for name in names
            # A function of the user's may merely have the same name.
            if name not in self.functions
            or any(
                called_name(call) in names
                for each in self.functions[name]
                for call in calls_in(each)
            )
        ]
        found = set(pending)
        while pending:
            for call in self.calls.get(pending.pop(), []):
                caller = getattr(self.scopes(call)[0], "name", None)
                if caller and caller not in found:
                    found.add(caller)
                    pending.append(caller)
        return found

    def guards(
        self, node: ast.AST, until: ast.AST | None = None, with_jumps: bool = False
    ) -> list[tuple[ast.expr, bool | None]]:
        """Return the parts of the `if` tests around a node, inside `until` or else its function.

        With `with_jumps`, add the tests of earlier `if ...: continue` and `if ...: return`.
        """
        found: list[tuple[ast.expr, bool | None]] = []
        for parent in self.ancestors(node):
            body = getattr(parent, "body", None)
            if with_jumps and isinstance(body, list) and node in body:
                for earlier in body[: body.index(node)]:
                    if isinstance(earlier, ast.If) and is_jump(earlier.body[-1]):
                        found += parts_of(earlier.test, False)
            if parent is until or isinstance(parent, FUNCTIONS):
                break
            if isinstance(parent, ast.If) and node is not parent.test:
                found += parts_of(parent.test, node in parent.body)
            node = parent
        return found

    def results(self, call: ast.Call) -> list[ast.expr]:
        """Return the expressions that the user's code may return from this call."""
        name = called_name(call)
        functions = self.functions.get(name, [])
        variable = self.variable(call.func)
        values = [value for value, _ in self.definitions(variable)] if variable else []
        if not functions and values:  # The variable holds a lambda or an object.
            functions = self.functions.get("__call__", [])
        lambdas = [value.body for value in values if isinstance(value, ast.Lambda)]
        return [*lambdas, *(value for function in functions for value in self.returns[function])]

    def reads_clock(self, node: ast.AST, depth: int = 3) -> bool:
        for part in ast.walk(node):
            if isinstance(part, ast.Call) and CLOCK.fullmatch(called_name(part)):
                return True
            variable = self.variable(part) if depth else None
            for value, position in self.definitions(variable) if variable else []:
                if position is None and self.reads_clock(value, depth - 1):
                    return True
        return False

    def contender(self, comparison: ast.Compare) -> int | None:
        """If one side is the best value so far of the other, return the other's index, 0 or 1."""
        sides = comparison.left, comparison.comparators[0]
        for index in (0, 1):
            contenders = {
                ast.dump(part) for part in ast.walk(sides[index]) if self.variable(part) is not None
            }
            for part in ast.walk(sides[1 - index]):
                variable = self.variable(part)
                for value, _ in self.definitions(variable) if variable else []:
                    if contenders.intersection(map(ast.dump, copied_values(value))):
                        return index
        return None


def unpack(definition: Definition) -> Definition:
    value, position = definition
    if position is not None and isinstance(value, ast.Tuple) and position < len(value.elts):
        return Definition(value.elts[position])
    return definition


def copied_values(value: ast.expr) -> list[ast.expr]:
    """For `min(best, loss.item())`, return `best` and `loss`."""
    if isinstance(value, ast.Call) and called_name(value) in CONVERSIONS | {"min", "max"}:
        return [copied for each in inputs_of(value) for copied in copied_values(each)]
    if isinstance(value, ast.IfExp):
        return [value.body, value.orelse]
    return [value]


def inputs_of(call: ast.Call) -> list[ast.expr]:
    return [call.func.value, *call.args] if isinstance(call.func, ast.Attribute) else call.args


class Tracer:
    """Follows a condition back through flags and counters. It stops at the `ends` comparisons."""

    def __init__(self, program: Program, ends: set[Site]) -> None:
        self.program, self.ends = program, ends
        self.traced: dict[tuple[ast.AST, bool, int | None], Sources] = {}
        self.depth = 0

    def trace(self, node: ast.AST, is_flag: bool = True, position: int | None = None) -> Sources:
        """`is_flag` is False for the operands of a comparison, such as a counter and its limit."""
        key = node, is_flag, position
        if key not in self.traced:
            self.traced[key] = Sources()  # A counter depends on itself.
            if self.depth < MAX_DEPTH:
                self.depth += 1
                self.traced[key] = self.trace_expression(node, is_flag, position)
                self.depth -= 1
        return self.traced[key]

    def trace_expression(self, node: ast.AST, is_flag: bool, position: int | None) -> Sources:
        program, sources = self.program, Sources()
        if isinstance(node, ast.Call):
            return self.trace_call(node, is_flag, position)
        if variable := program.variable(node):
            return self.trace_variable(variable, is_flag)
        if isinstance(node, ast.Compare) and is_comparison(node):
            sources.comparisons.append(node)
            if program.site(node) in self.ends:
                return sources
            is_flag = False
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                sources.add(self.trace(child, is_flag))
        return sources

    def trace_call(self, call: ast.Call, is_flag: bool, position: int | None) -> Sources:
        name, sources = called_name(call), Sources()
        if name in CONVERSIONS | ARITHMETIC:
            for value in inputs_of(call):
                sources.add(self.trace(value, is_flag))
        elif results := self.program.results(call):
            definitions = [unpack(Definition(value, position)) for value in results]
            sources = self.trace_definitions(definitions, is_flag)
        elif COLLECTIVE.search(name):
            sources.is_communicated = True
        else:
            sources.is_unknown = is_flag
        return sources

    def trace_variable(self, variable: Variable, is_flag: bool) -> Sources:
        program = self.program
        if variable in program.sent:
            return Sources(is_communicated=True)
        definitions = program.definitions(variable)
        if variable.name.startswith("."):
            assigned = program.assignments.get(variable.name, [])
            if not is_flag and len({target.owner for target, _ in assigned} - {None}) > 1:
                # Several classes have a counter of this name, and the object's class is not known.
                own = [each for target, each in assigned if target.owner is variable.owner]
                definitions = own if variable.owner else []
            for function in program.functions.get(variable.name[1:], []):
                if "property" in map(ast.unparse, function.decorator_list):
                    definitions += map(Definition, program.returns[function])
        return self.trace_definitions(definitions, is_flag)

    def trace_definitions(self, definitions: list[Definition], is_flag: bool) -> Sources:
        sources = Sources()
        for value, position in definitions:
            own = self.trace(value, is_flag, position)
            if (own.is_communicated or own.is_unknown) and not self.decides_by_value(own):
                return own  # It may replace whatever this rank had decided alone.
            sources.add(own)
        for value, _ in definitions:
            function = getattr(self.program.scopes(value)[0], "name", None)
            sources.is_unknown |= function in self.program.signal_handlers
            for guard, _ in self.program.guards(value):
                sources.add(Sources(self.trace(guard).comparisons))
        return sources

    def decides_by_value(self, sources: Sources) -> bool:
        return any(self.program.site(each) in self.ends for each in sources.comparisons)
