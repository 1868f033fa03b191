"""A YAML writer that can emit comments, which PyYAML cannot. PyYAML still does the quoting."""

import re
from dataclasses import dataclass
from typing import Any

import yaml


@dataclass(frozen=True)
class Commented:
    """A value, and the comment to put above its key."""

    value: Any
    comment: str


def scalar(value: Any) -> str:
    # Kubernetes and PyYAML disagree on the types of y, no and 1e3, so quote all but plain words.
    if not isinstance(value, str):
        return str(value).lower()
    looks_like_a_word = re.fullmatch(r"(--)?[A-Za-z/][-\w./=]*", value, re.ASCII)
    if looks_like_a_word and not re.fullmatch(r"(?i)y|n|yes|no|on|off|true|false|null", value):
        return value
    return yaml.dump(value, default_style='"', width=2**30, allow_unicode=True).strip()


def block(text: str) -> list[str]:
    """Write a file's text as a literal block, or quote it if a block cannot hold it exactly."""
    lines = ["|", *indent(text.split("\n")[:-1])]
    is_plain = all(line.isprintable() for line in text.replace("\t", " ").split("\n"))
    fits = is_plain and re.fullmatch(r"(?s)\S.*[^\n]\n", text)
    return lines if fits else [scalar(text)]


def yaml_lines(data: dict | list) -> list[str]:
    """Render the data as lines of YAML, leaving out entries that are None or empty."""
    lines: list[str] = []
    if isinstance(data, list):
        for item in data:
            if isinstance(item, dict | list):
                first, *rest = yaml_lines(item)
                lines += [f"- {first}", *indent(rest)]
            else:
                first, *rest = block(item) if isinstance(item, str) else [scalar(item)]
                lines += [f"- {first}", *rest]
        return lines
    for key, entry in data.items():
        value = entry.value if isinstance(entry, Commented) else entry
        nested = yaml_lines(value) if isinstance(value, dict | list) else None
        if value is None or nested == []:
            continue
        if isinstance(entry, Commented):
            lines.append(f"# {entry.comment}")
        if nested:
            lines += [f"{scalar(key)}:", *indent(nested)]
        else:
            first, *rest = block(value) if isinstance(value, str) else [scalar(value)]
            lines += [f"{scalar(key)}: {first}", *rest]
    return lines


def indent(lines: list[str]) -> list[str]:
    return [f"  {line}" if line else "" for line in lines]
