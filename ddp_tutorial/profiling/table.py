"""Where each rank's step goes: as data, as a text table and as stacked bars."""

from typing import Any

from ddp_tutorial.profiling.diagnoses.finding import format_duration
from ddp_tutorial.profiling.measurements import PHASES
from ddp_tutorial.profiling.timings import Timings

Row = dict[str, Any]
MAX_ROWS = 8
MIN_LABELLED_FRACTION = 0.1  # A narrower part of a bar has no room for its time.
LABELS = (
    *("waiting for data", "forward", "backward"),
    *("waiting for other ranks", "optimizer", "between steps"),
)
DARK_BLUE = "#0072B2"
# Okabe and Ito's palette: blues and green for useful work, and warm colours for lost time.
COLOURS = ("#E69F00", "#56B4E9", DARK_BLUE, "#D55E00", "#009E73", "#CC79A7")


def make_rows(timings: Timings) -> list[Row]:
    means = {phase: timings.seconds(phase).mean(axis=1) for phase in PHASES}
    rows = []
    for index, rank in enumerate(timings.ranks):
        seconds = {phase: float(means[phase][index]) for phase in PHASES}
        step = sum(seconds.values())
        rows.append(
            {
                "rank": rank.rank,
                "host": rank.host,
                "device": rank.device,
                **seconds,
                "samples_per_second": float(timings.samples_per_step[index] / step) or None,
                "peak_memory": rank.peak_memory,
                "gpu_busy": rank.gpu_work and min(1.0, rank.gpu_work.kernel_seconds / step),
            }
        )
    return rows


def rows_to_show(rows: list[Row]) -> list[Row]:
    """In a large job, show rank 0, the rank that waits most and those that wait least."""
    if len(rows) <= MAX_ROWS:
        return rows
    by_waiting = sorted(rows[1:], key=lambda row: row["waiting"])
    chosen = [rows[0], by_waiting[-1], *by_waiting[: MAX_ROWS - 2]]
    return sorted(chosen, key=lambda row: row["rank"])


def format_table(rows: list[Row]) -> list[str]:
    has_gpu = any(row["gpu_busy"] for row in rows)
    table = [
        ["", "waiting", "", "", "waiting", "", "between", "samples", "peak", "GPU"],
        ["rank", "for data", "forward", "backward", "for ranks", "optimizer", "steps"]
        + ["a second", "memory", "busy"],
    ]
    for row in rows_to_show(rows):
        rate, busy = row["samples_per_second"], row["gpu_busy"]
        table.append(
            [
                str(row["rank"]),
                *(format_duration(row[phase]) for phase in PHASES),
                f"{rate:,.0f}" if rate else "-",
                f"{row['peak_memory'] / 2**30:.2f} GiB",
                f"{busy:.0%}" if busy else "-",
            ]
        )
    table = [cells if has_gpu else cells[:-1] for cells in table]
    widths = [max(map(len, column)) for column in zip(*table)]
    lines = ["  ".join(map(str.rjust, cells, widths)) for cells in table]
    if len(rows) > MAX_ROWS:
        lines.append(f"The other {len(rows) - MAX_ROWS} ranks are in the --json report.")
    return lines


def draw_part(label: str, colour: str, seconds: float, fraction: float) -> str:
    duration = format_duration(seconds)
    ink = "white" if colour == DARK_BLUE else "black"
    style = (
        f"width: {fraction:.2%}; background: {colour}; color: {ink}; "
        "text-align: center; white-space: nowrap; overflow: hidden"
    )
    text = duration if fraction >= MIN_LABELLED_FRACTION else ""
    return f'<div title="{label}: {duration}" style="{style}">{text}</div>'


def draw_bars(rows: list[Row]) -> str:
    longest = max(sum(row[phase] for phase in PHASES) for row in rows)
    bars = []
    for row in rows_to_show(rows):
        parts = "".join(
            draw_part(label, colour, row[phase], row[phase] / longest)
            for phase, label, colour in zip(PHASES, LABELS, COLOURS)
        )
        bars.append(
            '<div style="display: flex; margin: 3px 0; line-height: 1.8">'
            f'<div style="width: 5em">rank {row["rank"]}</div>'
            f'<div style="display: flex; flex: 1">{parts}</div></div>'
        )
    legend = " ".join(
        f'<span style="white-space: nowrap; margin-right: 0.8em">'
        f'<span style="color: {colour}">■</span> {label}</span>'
        for label, colour in zip(LABELS, COLOURS)
    )
    style = "max-width: 64em; margin-bottom: 0.5em; font-size: 0.85em"
    return f'<div style="{style}">{"".join(bars)}{legend}</div>'
