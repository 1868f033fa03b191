"""The rule `schedule`: first its logic without a run, then on whole scripts."""

import math
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.optim import lr_scheduler as lr

from ddp_tutorial import check_script
from ddp_tutorial.checking.events import LoopEnded, LoopRun
from ddp_tutorial.checking.recording.schedulers import forecast
from ddp_tutorial.checking.rules.schedule import Comparison
from ddp_tutorial.checking.run_length import RunLength, extrapolate
from ddp_tutorial.checking.verdicts import Finding, NotChecked, Passed
from ddp_tutorial.instrumenting.wording import Location, source_line
from support import require
from support.checking import edited, parametrize_cases

pytestmark = pytest.mark.filterwarnings("ignore:.*(lr_scheduler.step|get_last_lr)")

EPOCHS, BATCHES, RANKS = 20, 500, 4
STEPS = EPOCHS * BATCHES
PER_STEP = RunLength(STEPS, STEPS, EPOCHS)
PER_EPOCH = RunLength(EPOCHS, STEPS, EPOCHS)
PER_RANK = RunLength(RANKS * STEPS, STEPS, EPOCHS)
ACCUMULATING = RunLength(STEPS, STEPS, EPOCHS, micro_batches=8)


def new_optimizer():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1, momentum=0.9)


def build(cls, *args, **kwargs):
    return lambda optimizer: cls(optimizer, *args, **kwargs)


def linear(steps):
    return build(lr.LambdaLR, lambda step: min((step + 1) / 10, max(0, 1 - step / steps)))


def cosine_to_floor(steps):
    return build(lr.LambdaLR, lambda step: 0.55 + 0.45 * math.cos(math.pi * min(1, step / steps)))


def warm_up_then_cosine(steps):
    def make(optimizer):
        parts = [
            lr.LinearLR(optimizer, total_iters=50),
            lr.CosineAnnealingLR(optimizer, steps - 50),
        ]
        return lr.SequentialLR(optimizer, parts, [50])

    return make


class Halving(lr.LRScheduler):
    """It has no formula, so the forecast has to step it."""

    def get_lr(self):
        return [group["lr"] / 2 for group in self.optimizer.param_groups]


def judge(make_scheduler, length, **options):
    curve = forecast(make_scheduler(new_optimizer()))
    return Comparison(Location("train.py", 1), curve, length, RANKS).judge(**options)


def table(argnames, **cases):
    return parametrize_cases(argnames, cases, quick=cases)


@table(
    "make_scheduler",
    linear=[linear(300)],
    sequential=[warm_up_then_cosine(300)],
    one_cycle=[build(lr.OneCycleLR, 1.0, total_steps=401)],
    drops=[build(lr.MultiStepLR, [30, 60])],
    polynomial=[build(lr.PolynomialLR, 300, 2)],
)
def test_the_forecast_is_what_stepping_gives(make_scheduler):
    curve, scheduler = forecast(make_scheduler(new_optimizer())), make_scheduler(new_optimizer())
    for step in range(400):
        assert curve.rates[step] == pytest.approx(scheduler.get_last_lr()[0], abs=1e-9)
        scheduler.step()


@pytest.mark.parametrize("make", [linear, cosine_to_floor, warm_up_then_cosine])
def test_the_end_of_a_long_decay_is_found_exactly(make):
    assert forecast(make(1_234_567)(new_optimizer())).horizon().step == 1_234_567


@table(
    "make_scheduler, length, words",
    once_per_rank=(linear(STEPS), PER_RANK, "4 times per optimizer step"),
    cosine_once_per_rank=(warm_up_then_cosine(STEPS), PER_RANK, "starts to rise again"),
    floor_once_per_rank=(cosine_to_floor(STEPS), PER_RANK, "0.1 times its peak"),
    cosine_overrun=(build(lr.CosineAnnealingLR, 4200), PER_STEP, "rise again after 42%"),
    cosine_in_epochs=(build(lr.CosineAnnealingLR, EPOCHS), PER_STEP, "fits the 20 epochs"),
    drops_in_epochs=(build(lr.MultiStepLR, [10, 15], 0.5), PER_STEP, "fits the 20 epochs"),
    endless_drops=(build(lr.StepLR, 7), PER_STEP, "practically zero"),
    own_class=(Halving, PER_STEP, "practically zero"),
    one_cycle_too_short=(build(lr.OneCycleLR, 1.0, STEPS // 2), PER_STEP, "after 50%"),
    negative_rate=(build(lr.LambdaLR, lambda step: 1 - step / 7000), PER_STEP, "after 70%"),
    undivided_data=(linear(RANKS * STEPS - 37), PER_STEP, "4 is the number of ranks"),
    without_accumulation=(linear(8 * STEPS), ACCUMULATING, "8 is the number of micro-batches"),
    stepped_per_epoch=(build(lr.OneCycleLR, 1.0, STEPS), PER_EPOCH, "sized in optimizer steps"),
)
def test_a_schedule_that_does_not_fit_is_reported(make_scheduler, length, words):
    verdict = judge(make_scheduler, length)
    assert isinstance(verdict, Finding) and words in verdict.evidence, verdict


@table(
    "make_scheduler, length, expected",
    linear=(linear(STEPS), PER_STEP, Passed),
    sized_for_every_rank=(linear(RANKS * STEPS), PER_RANK, Passed),
    cosine_per_epoch=(build(lr.CosineAnnealingLR, EPOCHS), PER_EPOCH, Passed),
    one_cycle=(build(lr.OneCycleLR, 1.0, STEPS), PER_STEP, Passed),
    warm_restarts=(build(lr.CosineAnnealingWarmRestarts, EPOCHS), PER_STEP, Passed),
    four_restarts=(build(lr.CosineAnnealingWarmRestarts, STEPS), PER_RANK, Passed),
    cyclic=(build(lr.CyclicLR, 0, 0.1, STEPS // 2), PER_RANK, Passed),
    warm_up_then_constant=(build(lr.LinearLR, total_iters=EPOCHS), PER_STEP, Passed),
    floor_held_at_the_end=(cosine_to_floor(0.8 * STEPS), PER_STEP, Passed),
    first_drop_after_the_run=(build(lr.StepLR, 30), PER_EPOCH, Passed),
    early_drops=(build(lr.MultiStepLR, [3, 6]), PER_EPOCH, Passed),
    exponential=(build(lr.ExponentialLR, 0.7), PER_EPOCH, Passed),
    a_cosine_per_epoch=(build(lr.CosineAnnealingLR, BATCHES), PER_STEP, NotChecked),
    whole_cosines=(build(lr.CosineAnnealingLR, EPOCHS // 5), PER_EPOCH, NotChecked),
    fixed_length_on_little_data=(linear(200), RunLength(48, 48, 3), NotChecked),
    warm_up_beyond_the_end=(
        build(lr.LambdaLR, lambda step: step / 192 if step < 192 else 0),
        RunLength(48, 48, 3),
        NotChecked,
    ),
    short_trial=(linear(7 * STEPS), PER_STEP, NotChecked),
    short_trial_in_epochs=(build(lr.CosineAnnealingLR, RANKS * EPOCHS), PER_EPOCH, NotChecked),
    still_warming_up=(build(lr.LinearLR, 0.01, total_iters=9 * STEPS), PER_STEP, NotChecked),
    may_end_early=(linear(100), RunLength(STEPS, STEPS, may_end_early=True), NotChecked),
)
def test_a_deliberate_design_gets_no_finding(make_scheduler, length, expected):
    verdict = judge(make_scheduler, length)
    assert isinstance(verdict, expected), verdict


def test_one_epoch_of_four_may_be_a_trial_only_if_the_script_was_given_arguments():
    schedule, one_epoch = linear(RANKS * BATCHES), RunLength(BATCHES, BATCHES)
    assert isinstance(judge(schedule, one_epoch), Finding)
    assert isinstance(judge(schedule, one_epoch, has_arguments=True), NotChecked)


@table(
    "iterations, length, expected",
    every_batch=(range(1, 41), 1000, 1000),
    every_fourth_batch_and_the_last=([*range(4, 40, 4), 39], 1000, 250),
    unknown_length=(range(1, 41), None, None),
    only_once=([1], 1000, None),
    only_at_the_start=(range(1, 6), 1000, None),
)
def test_a_shortened_loop_is_extrapolated_only_if_it_is_regular(iterations, length, expected):
    loop = LoopRun(Location("train.py", 1), 1)
    ends = {loop: LoopEnded(loop, 40, length, True, False, True)}
    assert extrapolate([((loop, number),) for number in iterations], ends) == expected


def classic(scheduler, after_step="scheduler.step()", after_epoch=""):
    """Return classic.py with a scheduler, and 5 epochs of 100 batches on each of two ranks."""
    edits = {
        "make_data(512)": "make_data(3200)",
        "loader, optimizer):": "loader, optimizer, scheduler):",
        "optimizer.step()": f"optimizer.step()\n{after_step}",
        "for epoch in range(2):": f"""
            scheduler = torch.optim.lr_scheduler.{scheduler}
            for epoch in range(5):
        """,
        "train_epoch(ddp_model, loader, optimizer)": (
            f"train_epoch(ddp_model, loader, optimizer, scheduler)\n{after_epoch}"
        ),
    }
    return edited("classic", edits)


def accelerated(total_steps):
    """Return a script in the style of diffusers' examples, which ends after 3,000 steps."""
    edits = {
        "for _ in range(2):": f"""
            step, max_steps = 0, 3000
            decay = torch.optim.lr_scheduler.PolynomialLR(optimizer, {total_steps})
            scheduler = accelerator.prepare(decay)
            for _ in range(10**6):
                if step >= max_steps:
                    break
        """,
        "optimizer.step()": "optimizer.step()\nscheduler.step()\nstep += 1",
    }
    return edited("accelerated", edits)


LIGHTNING = """
import lightning as L
import torch
from torch.utils.data import DataLoader

data = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
loader = DataLoader(data, 8, shuffle=True)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3 * len(loader))
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


trainer = L.Trainer(max_epochs=3, devices=2, logger=False, enable_checkpointing=False)
trainer.fit(Model(), loader)
"""
EARLY_STOP = "if evaluate(model, test_set) > 2:\n    break"
CLAMPED = "scheduler.step()\noptimizer.param_groups[0]['lr'] = max(0.05, *scheduler.get_last_lr())"
KEPT_ABOVE_A_FLOOR = "if scheduler.get_last_lr()[0] > 1e-9:\n    scheduler.step()"


def check(source):
    for library in ("accelerate", "lightning"):
        if f"{library} " in source:
            require(find_spec(library), library)
    Path("train.py").write_text(source)
    return check_script("train.py", nodes=1, nproc_per_node=2)


@parametrize_cases(
    "source, words",
    {
        "epochs_stepped_per_batch": (classic("CosineAnnealingLR(optimizer, 5)"), "of about 500"),
        "accelerate": (accelerated("max_steps"), "2 times per optimizer step"),
        "lightning": (LIGHTNING, "2 is the number of ranks"),
    },
    quick=["epochs_stepped_per_batch"],
)
def test_a_buggy_script_gets_the_warning(source, words):
    report = check(source)
    assert [finding["rule"] for finding in report["findings"]] == ["schedule"], str(report)
    (finding,) = report["findings"]
    assert finding["severity"] == "warning" and words in finding["message"], str(report)
    line = source_line(Location(finding["file"], finding["line"]))
    assert line in ("scheduler.step()", "trainer.fit(Model(), loader)")


@parametrize_cases(
    "source, reason",
    {
        "per_epoch": (classic("CosineAnnealingLR(optimizer, 5)", "", "scheduler.step()"), None),
        "accelerate": (accelerated("max_steps * accelerator.num_processes"), None),
        "early_stop": (classic("PolynomialLR(optimizer, 100)", after_epoch=EARLY_STOP), "early"),
        "conditional": (classic("ExponentialLR(optimizer, 0.9)", KEPT_ABOVE_A_FLOOR), "condition"),
        "clamped_by_hand": (classic("ExponentialLR(optimizer, 0.9)", CLAMPED), "step count alone"),
    },
    quick=[],
)
def test_a_correct_script_gets_no_warning(source, reason):
    report = check(source)
    assert report["findings"] == [] and report.exit_code == 0, str(report)
    reasons = {entry["rule"]: entry["reason"] for entry in report["not_checked"]}
    if reason:
        assert reason in reasons.get("schedule", ""), str(report)
    else:
        assert "schedule" in report["passed"], str(report)
