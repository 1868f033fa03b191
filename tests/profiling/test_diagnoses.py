"""The diagnoses' thresholds, order and gains, on made-up measurements. No process starts."""

from dataclasses import replace
from pathlib import Path

import pytest

from ddp_tutorial.errors import UsageError
from ddp_tutorial.profiling.measurements import (
    PHASES,
    HotLine,
    Loader,
    Measurement,
    StepTimes,
)
from ddp_tutorial.profiling.plan import Plan
from ddp_tutorial.profiling.report import Report
from ddp_tutorial.profiling.timings import Timings

STEPS = 4
LINES = {phase: line for line, phase in enumerate(PHASES, start=10)}
LINES["waiting"] = LINES["backward"]  # DDP waits inside backward().
LOADER = Loader("train.py", 5, workers=0, prefetch_depth=0, is_persistent=False)


def measurement(*, loader=None, all_reduces=1, **milliseconds):
    """Each phase takes the same time in every step, or has a list with a time for each."""
    steps = [StepTimes(5 + index, input_samples=8) for index in range(STEPS)]
    hot_lines = []
    for phase, times in milliseconds.items():
        times = times if isinstance(times, list) else [times] * STEPS
        for step, time in zip(steps, times):
            step.seconds[phase] = time / 1000
        hot_lines.append(HotLine(phase, "train.py", LINES[phase], sum(times) / 1000 / STEPS, STEPS))
    for step in steps:
        step.all_reduces = all_reduces
        step.loader_seconds = step.seconds["data"] if loader else 0.0
    return Measurement(
        rank=0,
        world_size=2,
        host="node",
        device="cpu",
        cores=16,
        peak_memory=2**30,
        steps=steps,
        hot_lines=hot_lines,
        host_syncs=[],
        loader=loader,
        gpu_work=None,
        skipped_command=None,
    )


def report_on(*ranks):
    plan = Plan(Path("train.py"), (), len(ranks), STEPS, timeout=1, wants_trace=False)
    return Report(plan, Timings([replace(each, rank=n) for n, each in enumerate(ranks)]), None)


def gains(*ranks):
    return [(each["rule"], round(each["gain"], 3)) for each in report_on(*ranks)["findings"]]


@pytest.mark.parametrize(
    "phase, rule",
    [("data", "input-bound"), ("waiting", "communication-bound"), ("between", "between-steps")],
)
def test_a_cause_that_costs_under_a_tenth_of_the_step_is_no_finding(phase, rule):
    assert gains(*[measurement(backward=91, **{phase: 9})] * 2) == []
    assert gains(*[measurement(backward=89, **{phase: 11})] * 2) == [(rule, 0.11)]


def test_a_rank_that_is_slower_by_under_a_tenth_is_no_straggler():
    assert gains(measurement(forward=91, waiting=9), measurement(forward=100)) == []
    ranks = measurement(forward=89, waiting=11), measurement(forward=100)
    assert gains(*ranks) == [("straggler", 0.11)]


def test_findings_come_largest_first():
    rank = measurement(data=15, backward=20, waiting=25, between=40)
    expected = [("between-steps", 0.4), ("communication-bound", 0.25), ("input-bound", 0.15)]
    assert gains(rank, rank) == expected
    report = report_on(rank, rank)
    assert [each["line"] for each in report["findings"]] == [
        LINES[phase] for phase in ("between", "backward", "data")
    ]
    assert report["step_seconds"] == pytest.approx(0.1)
    assert report["samples_per_second"] == pytest.approx(160)


def test_waiting_for_a_straggler_is_not_blamed_on_the_network():
    fast = measurement(forward=20, backward=20, waiting=60)
    ranks = [fast, fast, measurement(forward=20, backward=80), fast]
    assert gains(*ranks) == [("straggler", 0.6)]
    (finding,) = report_on(*ranks)["findings"]
    assert "rank 2" in finding["message"] and "in the backward pass" in finding["message"]


def test_a_stragglers_excess_is_counted_only_once():
    ranks = measurement(data=20, forward=30, waiting=50), measurement(data=70, forward=30)
    assert gains(*ranks) == [("straggler", 0.5), ("input-bound", 0.2)]


def test_saving_on_rank_0_is_work_between_steps_but_on_another_rank_is_a_straggler():
    busy, idle = measurement(forward=40, between=60), measurement(forward=40, waiting=60)
    assert gains(busy, idle) == [("between-steps", 0.6)]
    assert gains(idle, busy) == [("straggler", 0.6)]


def test_ranks_that_take_turns_to_wait_for_data_are_input_bound():
    even, odd = [60, 0, 60, 0], [0, 60, 0, 60]
    first = measurement(data=even, forward=40, waiting=odd)
    second = measurement(data=odd, forward=40, waiting=even)
    assert gains(first, second) == [("input-bound", 0.6)]


def test_no_sync_can_save_all_but_one_all_reduce():
    rank = measurement(backward=20, waiting=80, all_reduces=4)
    assert gains(rank, rank) == [("communication-bound", 0.6)]


def test_nobody_waits_for_a_slow_copy_that_has_no_process_group():
    copies = [replace(measurement(forward=time), world_size=None) for time in (40, 100)]
    assert gains(*copies) == []


@pytest.mark.parametrize(
    "loader, line, advice",
    [
        (None, LINES["data"], "Move this work into a Dataset"),
        (LOADER, LOADER.line, "num_workers above 0"),
        (replace(LOADER, workers=2), LOADER.line, "Raise num_workers"),
        (replace(LOADER, workers=8), LOADER.line, "only 8 cores"),
    ],
)
def test_the_advice_on_input_fits_the_loader_and_the_cores(loader, line, advice):
    (finding,) = report_on(*[measurement(data=50, forward=50, loader=loader)] * 2)["findings"]
    assert finding["line"] == line and advice in finding["message"]


def test_only_the_steps_that_all_ranks_measured_count():
    first, second = measurement(forward=[900, 10, 10, 10]), measurement(forward=10)
    report = report_on(first, replace(second, steps=second.steps[1:]))
    assert report["steps"] == 3 and report["step_seconds"] == pytest.approx(0.01)
    with pytest.raises(UsageError, match="Raise --steps"):
        report_on(replace(first, steps=first.steps[:1]), replace(second, steps=second.steps[1:]))


def test_a_measurement_survives_the_trip_between_nodes():
    sent = measurement(data=50, forward=50, loader=LOADER)
    assert Measurement.from_json(sent.to_json()) == sent


def test_a_large_job_fits_one_screen_and_shows_its_straggler():
    ranks = [measurement(forward=50, waiting=50)] * 64
    ranks[41] = measurement(forward=100)
    report = report_on(*ranks)
    lines = str(report).splitlines()
    assert len(report["table"]) == 64 and len(lines) <= 30
    assert any(line.split()[:1] == ["41"] for line in lines)


def test_a_notebook_shows_the_users_line_as_text():
    Path("train.py").write_text("log('<b>loss</b>')\n" * 20)
    page = report_on(*[measurement(forward=50, between=50)] * 2)._repr_html_()
    assert "&lt;b&gt;loss" in page and "<b>loss" not in page
