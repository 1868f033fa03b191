"""Works out what a piece of the user's code can do, from the library functions that it calls.

The user's own functions are followed to their definitions, so their names mean nothing here.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ddp_tutorial.checking.events import Effect

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
LOOPS = (ast.For, ast.While)
# Each pattern is matched against a call's full name, with the file's imports resolved.
LIBRARY_CALLS = {
    Effect.COLLECTIVE: re.compile(
        r"^(torch|deepspeed)\.(distributed|comm)\.(\w+\.)*(all_|reduce|gather|scatter|broadcast)"
        r"|\.(all_reduce|all_gather|(monitored_)?barrier|wait_for_everyone|gather_for_metrics)$"
        r"|\.(save_state|consolidate_state_dict|full_tensor)$"
        r"|^torch\.distributed\.checkpoint\.(\w+\.)*(save|async_save|get_\w*state_dict)$"
    ),
    Effect.SAVE: re.compile(
        r"^torch\.(\w+\.)*(async_)?save$|^safetensors\..*save"
        r"|\.(state_dict|save_(pretrained|state|model|checkpoint))$"
    ),
    Effect.EVALUATION: re.compile(r"^torch\.(no_grad|inference_mode)$|\.(eval|evaluate|compute)$"),
    Effect.TRAINING: re.compile(r"\.(step|backward|no_sync|set_epoch)$"),
}


class Call(NamedTuple):
    name: str  # Such as "torch.distributed.barrier", or ".step" for a method of some object.
    is_own_method: bool = False  # It is called on the first argument of the enclosing method.

    @property
    def is_ambiguous(self) -> bool:
        """A method of some other object may be a library's, even if the user defines the name."""
        return self.name.startswith(".") and not self.is_own_method


def descendants(node: ast.AST, skip_inside: tuple[type, ...]) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, skip_inside):
            yield from descendants(child, skip_inside)


def contains_yield(loop: ast.AST) -> bool:
    """A loop that yields produces data. Only the loop that consumes the data is truncated."""
    return any(isinstance(part, ast.Yield | ast.YieldFrom) for part in descendants(loop, SCOPES))


class SourceFile:
    """One of the user's files, before it is rewritten."""

    def __init__(self, tree: ast.AST, filename: str) -> None:
        self.tree, self.filename = tree, filename
        self.nodes: list[ast.AST] = [tree]
        self.parents: dict[ast.AST, ast.AST] = {}
        for node in self.nodes:  # The list grows until it holds the whole tree.
            for child in ast.iter_child_nodes(node):
                self.parents[child] = node
                self.nodes.append(child)
        self.calls_by_statement: dict[ast.AST, frozenset[Call]] = {}
        self.imports: dict[str, str] = {}
        for node in self.nodes:
            if isinstance(node, ast.Import):
                for alias in node.names:
                    package = alias.name.partition(".")[0]
                    self.imports[alias.asname or package] = alias.name if alias.asname else package
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    self.imports[alias.asname or alias.name] = f"{node.module or ''}.{alias.name}"
        self.calls = {
            node: self.describe(node.func) for node in self.nodes if isinstance(node, ast.Call)
        }

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def scope_of(self, node: ast.AST) -> ast.AST:
        return next((each for each in self.ancestors(node) if isinstance(each, SCOPES)), self.tree)

    def loop_around(self, node: ast.AST) -> ast.For | ast.While | None:
        found = next((a for a in self.ancestors(node) if isinstance(a, SCOPES + LOOPS)), None)
        return found if isinstance(found, LOOPS) else None

    def full_name(self, node: ast.expr) -> str:
        if isinstance(node, ast.Attribute):
            owner = self.full_name(node.value)
            return f"{owner if self.is_imported(node.value) else ''}.{node.attr}"
        return self.imports.get(node.id, node.id) if isinstance(node, ast.Name) else ""

    def is_imported(self, node: ast.expr) -> bool:
        while isinstance(node, ast.Attribute):
            node = node.value
        return isinstance(node, ast.Name) and node.id in self.imports

    def describe(self, function: ast.expr) -> Call:
        owner, scope = getattr(function, "value", None), self.scope_of(function)
        is_own_method = (
            isinstance(owner, ast.Name)
            and isinstance(scope, ast.FunctionDef)
            and isinstance(self.parents[scope], ast.ClassDef)
            and owner.id in [argument.arg for argument in scope.args.args[:1]]
        )
        return Call(self.full_name(function), is_own_method)

    def calls_in(self, statements: Iterable[ast.AST]) -> frozenset[Call]:
        return frozenset().union(*map(self.calls_in_statement, statements))

    def calls_in_statement(self, statement: ast.AST) -> frozenset[Call]:
        if statement in self.calls_by_statement:
            return self.calls_by_statement[statement]
        found: set[Call] = set()
        for part in descendants(statement, (ast.stmt,)):
            if isinstance(part, ast.stmt):
                found |= self.calls_in_statement(part)
            elif isinstance(part, ast.Call):
                found.add(self.calls[part])
            elif isinstance(part, ast.keyword) and part.arg == "sync_dist":  # Lightning's logging.
                found.add(Call(".all_reduce"))
            elif isinstance(part, ast.Attribute) and part.attr == "require_backward_grad_sync":
                found.add(Call(".no_sync"))
        return self.calls_by_statement.setdefault(statement, frozenset(found))

    def arms(self, branch: ast.If) -> tuple[list[ast.stmt], list[ast.stmt]]:
        """Return the code that runs only if the test is true, and only if it is false."""
        if not isinstance(branch.body[-1], ast.Continue | ast.Return | ast.Break):
            return branch.body, branch.orelse
        blocks = (value for _, value in ast.iter_fields(self.parents[branch]))
        block = next(block for block in blocks if isinstance(block, list) and branch in block)
        return branch.body, branch.orelse + block[block.index(branch) + 1 :]


class CallGraph:
    """The calls in each function of the user's files that have been loaded so far."""

    def __init__(self) -> None:
        self.bodies: dict[str, set[Call]] = defaultdict(set)  # A method's name begins with a dot.
        self.modules: set[str] = set()
        self.known: dict[frozenset[Call], Effect] = {}

    def add(self, source: SourceFile) -> None:
        self.known.clear()
        path = Path(source.filename)
        self.modules |= {path.stem, path.parent.name}
        for node in source.nodes:
            if isinstance(node, ast.FunctionDef):
                prefix = "." if isinstance(source.parents[node], ast.ClassDef) else ""
                self.bodies[prefix + node.name] |= source.calls_in([node])

    def body_of(self, call: Call) -> set[Call] | None:
        """Return the calls in the user's function of that name, if there is one."""
        module, _, name = call.name.rpartition(".")
        is_users = module.rpartition(".")[2] in self.modules and not module.startswith("torch.")
        return self.bodies.get(name if module and is_users else call.name)

    def reachable(self, calls: Iterable[Call], may_guess: bool) -> set[Call]:
        pending, seen = list(calls), set(calls)
        while pending:
            call = pending.pop()
            body = self.body_of(call) or set()
            # `model.train()` in an evaluation is not a call of the user's training loop.
            if body and call.is_ambiguous and (not may_guess or self.trains(body)):
                continue
            pending += body - seen
            seen |= body
        return seen

    def trains(self, calls: set[Call]) -> bool:
        return Call(".backward") in self.reachable(calls, may_guess=False)

    def effects_of(self, calls: frozenset[Call]) -> Effect:
        if calls not in self.known:
            self.known[calls] = Effect(0)
            for call in self.reachable(calls, may_guess=True):
                if call.is_ambiguous or self.body_of(call) is None:
                    self.known[calls] |= library_effects(call.name)
        return self.known[calls]


def library_effects(name: str) -> Effect:
    effects = Effect(0)
    for effect, pattern in LIBRARY_CALLS.items():
        if pattern.search(name):
            effects |= effect
    return effects
