"""Analyse Python source, and format the docstring and imports of a generated script."""

import ast
import symtable
import sys
from collections import defaultdict
from collections.abc import Iterable

Import = ast.Import | ast.ImportFrom


def split_imports(source: str) -> tuple[list[Import], str]:
    """The top-level imports, and the rest of the text with its comments."""
    imports = [node for node in ast.parse(source).body if isinstance(node, Import)]
    lines = source.encode().split(b"\n")  # ast counts columns in bytes.
    for node in reversed(imports):
        first = node.lineno - 1
        last = (node.end_lineno or node.lineno) - 1
        # Semicolons can put other statements on an import's line, and those must stay.
        before = lines[first][: node.col_offset]
        after = lines[last][node.end_col_offset :]
        others = before + after.lstrip(b"; \t")
        has_code = others and not others.startswith(b"#")
        lines[first : last + 1] = [others] if has_code else []
    return imports, b"\n".join(lines).decode().strip()


def globals_used(source: str) -> list[str]:
    """The global names that the source reads, in any scope."""

    def walk(table: symtable.SymbolTable) -> set[str]:
        used = [symbol for symbol in table.get_symbols() if symbol.is_referenced()]
        names = {symbol.get_name() for symbol in used if symbol.is_global()}
        for child in table.get_children():
            names |= walk(child)
        return names

    names = walk(symtable.symtable(source, "script", "exec"))
    # Annotations count too, though symtable leaves some of them out.
    for node in ast.walk(ast.parse(source)):
        if annotation := getattr(node, "annotation", None):
            names.update(part.id for part in ast.walk(annotation) if isinstance(part, ast.Name))
    return sorted(names)


def format_imports(imports: Iterable[Import]) -> str:
    """Merge the imports into one sorted block, as isort would."""
    modules: set[str] = set()
    names_by_module: defaultdict[str, set[str]] = defaultdict(set)
    for node in imports:
        aliases = [ast.unparse(alias) for alias in node.names]
        if isinstance(node, ast.Import):
            modules.update(aliases)
        else:
            names_by_module[node.module or "."].update(aliases)
    sections: defaultdict[int, list[str]] = defaultdict(list)
    for module in sorted(modules, key=str.lower):
        sections[import_section(module)].append(f"import {module}")
    for module in sorted(names_by_module, key=str.lower):
        sections[import_section(module)] += from_imports(module, names_by_module[module])
    return "\n\n".join("\n".join(sections[number]) for number in sorted(sections))


def from_imports(module: str, names: set[str]) -> list[str]:
    """One statement for all plain names, followed by one for each `name as alias`."""
    ordered = sorted(names, key=member_order)
    together = [name for name in ordered if " as " not in name]
    renamed = [f"from {module} import {name}" for name in ordered if " as " in name]
    if not together:
        return renamed
    statement = f"from {module} import {', '.join(together)}"
    if len(statement) > 100:
        one_per_line = "".join(f"    {name},\n" for name in together)
        statement = f"from {module} import (\n{one_per_line})"
    return [statement, *renamed]


def member_order(name: str) -> tuple[bool, bool, str]:
    """A sort key that puts constants first, then classes, then functions."""
    return not name.isupper(), not name[0].isupper(), name.lower()


def import_section(module: str) -> int:
    """The isort section: __future__, standard library, third party, or this package."""
    top = module.split(" ")[0].split(".")[0]
    if top == "__future__":
        return 0
    if top in sys.stdlib_module_names:
        return 1
    return 3 if top == "ddp_tutorial" else 2


def docstring(*paragraphs: str) -> str:
    """A docstring literal, escaped so that no text can end it early."""
    text = "\n\n".join(paragraphs)
    return '"""' + text.replace("\\", "\\\\").replace('"""', '\\"\\"\\"') + '\n"""'
