"""The result of a check: a dict in the `--json` format that prints as a readable report."""

import html
from collections import defaultdict
from typing import Any

from ddp_tutorial.checking.failures import Failure
from ddp_tutorial.checking.rules import load_rule
from ddp_tutorial.checking.verdicts import FAULT, WARNING, Finding, NotChecked, Passed, Verdict
from ddp_tutorial.instrumenting.wording import format_location, pluralize, source_line, wrap

FORMAT = 1
LIMITS = "A CPU run cannot reveal problems with NCCL, the network, GPU memory or mixed precision."
# Translucent backgrounds work in both light and dark notebook themes.
COLOURS = {FAULT: "rgba(213, 94, 0, .3)", WARNING: "rgba(240, 200, 0, .3)"}


def format_message(name: str, finding: Finding) -> str:
    return f"{finding.evidence}\nFix: {finding.fix} Lesson {load_rule(name).LESSON} explains why."


class Report(dict[str, Any]):
    """`exit_code` is 0 with no fault, 1 with a fault, and 2 if the script could not be checked."""

    def __init__(
        self,
        subject: str,
        verdicts: dict[str, Verdict],
        failure: Failure | None,
        run_summary: str,
        coverage: str = "",
    ) -> None:
        found = [
            (name, verdict) for name, verdict in verdicts.items() if isinstance(verdict, Finding)
        ]
        found.sort(key=lambda pair: pair[1].severity != FAULT)
        super().__init__(
            format=FORMAT,
            findings=[
                {
                    "rule": name,
                    "severity": finding.severity,
                    "file": finding.location.file,
                    "line": finding.location.line,
                    "message": format_message(name, finding),
                }
                for name, finding in found
            ],
            passed=[name for name, verdict in verdicts.items() if isinstance(verdict, Passed)],
            not_checked=[
                {"rule": name, "reason": verdict.reason}
                for name, verdict in verdicts.items()
                if isinstance(verdict, NotChecked)
            ],
        )
        has_fault = any(finding.severity == FAULT for _, finding in found)
        self.exit_code = 1 if has_fault else 2 if failure else 0
        self._coverage = coverage
        self._text = "\n".join(self._lines(subject, found, failure, run_summary))

    def add_note(self, text: str) -> None:
        self._text = "\n".join([self._text, *wrap(text)])

    def _lines(
        self,
        subject: str,
        found: list[tuple[str, Finding]],
        failure: Failure | None,
        run_summary: str,
    ) -> list[str]:
        severities = [finding.severity for _, finding in found]
        counts = [pluralize(severities.count(kind), kind) for kind in COLOURS if kind in severities]
        if failure:
            counts.append("only partly checked" if found or self["passed"] else "not checked")
        lines = [f"{subject}: {', '.join(counts) or 'no finding'}"]

        for name, finding in found:
            lines += [
                "",
                f"{finding.severity.upper()} {name} at {format_location(finding.location)}",
            ]
            lines += [
                f"    {source_line(finding.location)}",
                *wrap(format_message(name, finding), "  "),
            ]
        if failure:
            lines += ["", f"STOPPED: {failure.summary}.", *failure.details.splitlines()]
            if not found and not self["passed"]:
                return lines

        extent = f" (for {self._coverage})" if self._coverage and self["passed"] else ""
        lines += ["", *wrap(f"Passed{extent}: {', '.join(self['passed']) or 'nothing'}.")]
        by_reason = defaultdict(list)
        for entry in self["not_checked"]:
            by_reason[entry["reason"]].append(entry["rule"])
        if by_reason:
            lines.append("Not checked:")
        for reason, names in by_reason.items():
            first, *rest = wrap(f"{', '.join(names)}: {reason}.", "    ")
            lines += [first[2:], *rest]
        return [*lines, "", *wrap(run_summary), LIMITS]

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
