"""The result of a profile: a dict in the `--json` format that prints as a readable report."""

import html
from pathlib import Path
from typing import Any

from ddp_tutorial.instrumenting.wording import (
    WIDTH,
    Location,
    format_location,
    pluralize,
    source_line,
    wrap,
)
from ddp_tutorial.profiling.diagnoses import diagnose_all
from ddp_tutorial.profiling.diagnoses.finding import Finding, format_duration
from ddp_tutorial.profiling.plan import Plan
from ddp_tutorial.profiling.table import draw_bars, format_table, make_rows
from ddp_tutorial.profiling.timings import Timings

FORMAT = 1
LESSON = "11"
MAX_GAIN = 0.99  # Some of a step always remains.
NO_FINDING = "No finding: no cause that it looks for costs a tenth of the step."


def make_entry(plan: Plan, name: str, finding: Finding, step_seconds: float) -> dict[str, Any]:
    file, line = finding.location or Location(str(plan.script), 1)
    gain = min(float(finding.seconds / step_seconds), MAX_GAIN)
    message = (
        f"{finding.evidence}\nFix: {finding.fix} Lesson {LESSON} explains why.\n"
        f"Gain: at most {gain:.0%} of the step, which would be {1 / (1 - gain):.1f} times as fast."
    )
    return {"rule": name, "file": file, "line": line, "message": message, "gain": gain}


def make_notes(plan: Plan, timings: Timings, trace_folder: Path | None) -> list[str]:
    ranks, steps = timings.ranks, timings.step_numbers
    notes = [f"{pluralize(len(steps), 'step')} measured, after {steps[0]} of warm-up."]
    if max(len(rank.steps) for rank in ranks) < plan.steps:
        notes.append(f"The script ended before {plan.steps} could be.")
    if ranks[0].device.startswith("cuda"):
        notes.append("Times are the GPU's, so a phase includes the time that it spent idle.")
        if any(rank.gpu_work is None for rank in ranks):
            notes.append("No kernel was traced, so host-sync and fp32 were not checked.")
    elif ranks[0].device != "cpu":
        notes.append("Times are the host's, so the device's work may show in a later phase.")
    elif timings.is_oversubscribed:
        notes.append("There are more ranks than cores, so they also wait for a core.")
    if len(ranks) > 1 and ranks[0].world_size is None:
        notes.append("The script has no process group, so each rank was an independent copy.")
    if skipped := next((rank.skipped_command for rank in ranks if rank.skipped_command), None):
        notes.append(f"The shell command at {skipped} was skipped, because it could change files.")
    if trace_folder and any(trace_folder.glob("rank*.json")):
        notes.append(f"Open the traces in {trace_folder} at https://ui.perfetto.dev.")
    elif trace_folder:
        notes.append(
            "No trace was made: the script ended too soon or runs a profiler of its own, or "
            "torch's profiler failed."
        )
    return notes


def format_finding(entry: dict[str, Any]) -> tuple[str, str]:
    """Return a finding's title, and the text below it."""
    location = Location(entry["file"], entry["line"])
    source = f"    {source_line(location)}"
    if len(source) > WIDTH:
        source = f"{source[: WIDTH - 3]}..."
    title = f"{entry['rule']} at {format_location(location)}"
    return title, "\n".join([source, *wrap(entry["message"], "  ")])


def preformatted(text: str, css_class: str = "") -> str:
    """On a narrow screen it scrolls, because wrapping would break the table's columns."""
    style = "font-family: ui-monospace, monospace; white-space: pre; overflow-x: auto"
    return f'<pre class="{css_class}" style="{style}">{html.escape(text)}</pre>'


class Report(dict[str, Any]):
    def __init__(self, plan: Plan, timings: Timings, trace_folder: Path | None) -> None:
        rows = make_rows(timings)
        step_seconds = timings.step_seconds
        samples_per_second = float(timings.samples_per_step.sum() / step_seconds)
        super().__init__(
            format=FORMAT,
            findings=[
                make_entry(plan, name, finding, step_seconds)
                for name, finding in diagnose_all(timings)
            ],
            steps=len(timings.step_numbers),
            step_seconds=step_seconds,
            samples_per_second=samples_per_second or None,
            table=rows,
        )
        nodes = len({rank.host for rank in timings.ranks})
        device = timings.ranks[0].device.partition(":")[0].replace("cuda", "gpu").upper()
        self._headline = f"{Path(plan.name).name}, as {pluralize(len(rows), f'{device} rank')}"
        self._headline += f" on {nodes} nodes: " if nodes > 1 else ": "
        self._headline += f"{format_duration(step_seconds)} a step"
        if samples_per_second:
            self._headline += f", {samples_per_second:,.0f} samples a second"
        # The source lines are read now, because the user's next step is to edit them.
        self._findings = [format_finding(entry) for entry in self["findings"]]
        self._table = "\n".join(format_table(rows))
        self._notes = " ".join(make_notes(plan, timings, trace_folder))

    def __str__(self) -> str:
        findings = [f"{title}\n{text}" for title, text in self._findings] or [NO_FINDING]
        headline, notes = "\n".join(wrap(self._headline)), "\n".join(wrap(self._notes))
        return "\n\n".join([headline, self._table, *findings, notes])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        # Only the first finding is expanded, because it is the one to fix first.
        findings = "".join(
            f"<details{'' if index else ' open'}><summary>{html.escape(title)}</summary>"
            f"{preformatted(text)}</details>"
            for index, (title, text) in enumerate(self._findings)
        )
        # With no element around these, the book lets them follow its dark theme.
        return (
            f"<p><b>{html.escape(self._headline)}</b></p>{draw_bars(self['table'])}"
            f"{preformatted(self._table, 'not-on-slides')}"
            f'<div style="margin: 0.5em 0">{findings or NO_FINDING}</div>'
            f'<p class="not-on-slides">{html.escape(self._notes)}</p>'
        )
