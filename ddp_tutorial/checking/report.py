"""The result of a check: a dict in the form of `--json`, that also reads well."""

import html
import textwrap
from collections import defaultdict
from typing import Any

from ddp_tutorial.checking.obstacles import Obstacle
from ddp_tutorial.checking.rules import rule
from ddp_tutorial.checking.verdicts import (
    FAULT,
    WARNING,
    Finding,
    NotChecked,
    Passed,
    Verdict,
    cite,
    counted,
    source_line,
)

FORMAT = 1
WIDTH = 96
LIMITS = "A CPU run cannot show faults of NCCL, the network, GPU memory or mixed precision."
# Tints behind the page's own ink, so that they suit a light theme and a dark one.
COLOURS = {FAULT: "rgba(213, 94, 0, .3)", WARNING: "rgba(240, 200, 0, .3)"}


def wrap(text: str, indent: str = "") -> list[str]:
    """Lines that are already indented, such as a rank's, are kept whole."""
    lines = []
    for line in text.splitlines():
        parts = textwrap.wrap(
            line, WIDTH - len(indent), break_on_hyphens=False, break_long_words=False
        )
        lines += [line] if line.startswith(" ") or not parts else parts
    return [f"{indent}{line}".rstrip() for line in lines]


def message_of(name: str, finding: Finding) -> str:
    return f"{finding.evidence}\nFix: {finding.fix} Lesson {rule(name).LESSON} explains why."


class Report(dict[str, Any]):
    """`exit_code` is the command's: 0 with no fault, 1 with one, 2 if it could not be checked."""

    def __init__(
        self, subject: str, verdicts: dict[str, Verdict], obstacle: Obstacle | None, course: str
    ) -> None:
        found = [(name, each) for name, each in verdicts.items() if isinstance(each, Finding)]
        found.sort(key=lambda pair: pair[1].severity != FAULT)
        super().__init__(
            format=FORMAT,
            findings=[
                {
                    "rule": name,
                    "severity": finding.severity,
                    "file": finding.place.file,
                    "line": finding.place.line,
                    "message": message_of(name, finding),
                }
                for name, finding in found
            ],
            passed=[name for name, each in verdicts.items() if isinstance(each, Passed)],
            not_checked=[
                {"rule": name, "reason": each.reason}
                for name, each in verdicts.items()
                if isinstance(each, NotChecked)
            ],
        )
        has_fault = any(finding.severity == FAULT for _, finding in found)
        self.exit_code = 1 if has_fault else 2 if obstacle else 0
        self._text = "\n".join(self._lines(subject, found, obstacle, course))

    def _lines(
        self, subject: str, found: list[tuple[str, Finding]], obstacle: Obstacle | None, course: str
    ) -> list[str]:
        severities = [finding.severity for _, finding in found]
        counts = [counted(severities.count(kind), kind) for kind in COLOURS if kind in severities]
        if obstacle:
            counts.append("not checked to its end" if found or self["passed"] else "not checked")
        lines = [f"{subject}: {', '.join(counts) or 'no finding'}"]

        for name, finding in found:
            lines += ["", f"{finding.severity.upper()} {name} at {cite(finding.place)}"]
            lines += [f"    {source_line(finding.place)}", *wrap(message_of(name, finding), "  ")]
        if obstacle:
            lines += ["", f"STOPPED: {obstacle.summary}.", *obstacle.details.splitlines()]
            if not found and not self["passed"]:
                return lines

        lines += ["", *wrap(f"Passed: {', '.join(self['passed']) or 'nothing'}.")]
        by_reason = defaultdict(list)
        for entry in self["not_checked"]:
            by_reason[entry["reason"]].append(entry["rule"])
        if by_reason:
            lines.append("Not checked:")
        for reason, names in by_reason.items():
            first, *rest = wrap(f"{', '.join(names)}: {reason}.", "    ")
            lines += [first[2:], *rest]
        return [*lines, "", *wrap(course), LIMITS]

    def __str__(self) -> str:
        return self._text

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self._text)

    def _repr_html_(self) -> str:
        headline, *lines = html.escape(self._text).splitlines()
        for number, line in enumerate(lines):
            if colour := COLOURS.get(line.partition(" ")[0].lower()):
                lines[number] = f'<b style="background: {colour}">{line}</b>'
        body = "\n".join([f"<b>{headline}</b>", *lines])
        return f'<pre style="white-space: pre-wrap">{body}</pre>'
