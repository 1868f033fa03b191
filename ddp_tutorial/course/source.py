"""Taking Python source apart, and writing its header again."""

import ast
import symtable
import sys
from collections import defaultdict
from collections.abc import Iterable

Import = ast.Import | ast.ImportFrom
DEFINITIONS = (ast.FunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign)


def split_imports(source: str) -> tuple[list[Import], str]:
    """The top-level imports, and the rest of the text with its comments."""
    imports = [node for node in ast.parse(source).body if isinstance(node, Import)]
    lines = source.encode().split(b"\n")  # ast counts columns in bytes.
    for node in reversed(imports):
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        # Semicolons can put other statements on an import's line, and those must stay.
        before, after = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
        others = before + after.lstrip(b"; \t")
        has_code = others and not others.startswith(b"#")
        lines[first : last + 1] = [others] if has_code else []
    return imports, b"\n".join(lines).decode().strip()


def globals_used(source: str) -> list[str]:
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
    """One sorted block, as isort would write it."""
    plain: set[str] = set()
    names: defaultdict[str, set[str]] = defaultdict(set)
    for node in imports:
        target = plain if isinstance(node, ast.Import) else names[node.module or "."]
        target.update(ast.unparse(alias) for alias in node.names)
    sections: defaultdict[int, list[str]] = defaultdict(list)
    for module in sorted(plain, key=str.lower):
        sections[import_section(module)].append(f"import {module}")
    for module in sorted(names, key=str.lower):
        sections[import_section(module)] += from_imports(module, names[module])
    return "\n\n".join("\n".join(sections[number]) for number in sorted(sections))


def from_imports(module: str, names: set[str]) -> list[str]:
    """One statement for the names that are not renamed, then one for each that is."""
    ordered = sorted(names, key=member_order)
    together = [name for name in ordered if " as " not in name]
    renamed = [f"from {module} import {name}" for name in ordered if " as " in name]
    if not together:
        return renamed
    statement = f"from {module} import {', '.join(together)}"
    if len(statement) > 100:
        one_a_line = "".join(f"    {name},\n" for name in together)
        statement = f"from {module} import (\n{one_a_line})"
    return [statement, *renamed]


def member_order(name: str) -> tuple[bool, bool, str]:
    """Constants, then classes, then functions."""
    return not name.isupper(), not name[0].isupper(), name.lower()


def import_section(module: str) -> int:
    top = module.split(" ")[0].split(".")[0]
    if top == "__future__":
        return 0
    if top in sys.stdlib_module_names:
        return 1
    return 3 if top == "ddp_tutorial" else 2


def docstring(*paragraphs: str) -> str:
    text = "\n\n".join(paragraphs)
    return '"""' + text.replace("\\", "\\\\").replace('"""', '\\"\\"\\"') + '\n"""'
