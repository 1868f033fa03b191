"""A run is shortened by counts alone, and the report claims no more than the run has shown."""

import ast
import os
import textwrap
from contextlib import redirect_stdout
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn

from ddp_tutorial import check_script
from ddp_tutorial.checking import job
from ddp_tutorial.checking.events import CheckpointSaved
from ddp_tutorial.checking.experiments import record_run
from ddp_tutorial.checking.job import StopReason
from ddp_tutorial.checking.plan import RELAXED_FACTOR, Plan, ScratchDir
from ddp_tutorial.checking.recording.ast_rewrite import without_device_checks
from ddp_tutorial.checking.recording.costs import layer_cost
from ddp_tutorial.checking.recording.effects import CallGraph, SourceFile
from ddp_tutorial.checking.recording.loaders import may_end_pass
from ddp_tutorial.checking.recording.periodic import find_periods
from ddp_tutorial.checking.recording.truncation import EPOCH, RUN
from ddp_tutorial.cli import main
from ddp_tutorial.instrumenting.wording import Location
from support import require
from support.checking import UNEVEN_SHARDS, edited

STEP_LOOP = """
import atexit, time
import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
net = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
net.register_buffer("table", torch.ones(2))
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
profile = False

def train_step():
    optimizer.zero_grad()
    loss = model(torch.randn(8, 4)).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()
"""


def write_script(ending):
    Path("train.py").write_text(STEP_LOOP + textwrap.dedent(ending))
    return Path("train.py").absolute()


def plan_for(script, timeout=300):
    return Plan(script, (), 1, 2, "torchrun", timeout)


def unchecked(report):
    return {entry["rule"]: entry["reason"] for entry in report["not_checked"]}


def one_line(report):
    return " ".join(str(report).split())


@pytest.mark.parametrize(
    "code, is_forced",
    [
        ("if i % n == 0: torch.save(weights, path)", True),
        ("def f(): d.barrier()\nx = i % n == 0\nif x and y: f()", True),
        ("def f(): return not i % n\nif f(): model.eval()", True),
        ("def f():\n if i % n: return\n torch.save(weights, path)", True),
        # The user's training loop has the name of a method of nn.Module.
        (
            "class T:\n def train(self): loss.backward()\nif i % n == 0: m.eval(); m.train()",
            True,
        ),
        ("def save_checkpoint(): print()\nif i % save_every == 0: save_checkpoint()", False),
        ("if i % sync_interval_steps == 0: print(torch.gather(x, 0, y))", False),
        ("x = i % n == 0\nif x: d.all_reduce(loss)\nif x: optimizer.step()", False),
        ("if i % n == 0: d.barrier()\nmodel.require_backward_grad_sync = i % n == 0", False),
        ("def f(): sampler.set_epoch(i // n)\nif i % n == 0: f(); d.barrier()", False),
    ],
)
def test_a_periodic_branch_is_chosen_by_what_it_calls(code, is_forced):
    tree = ast.parse(f"import torch, torch.distributed as d\n{code}")
    source, call_graph = SourceFile(tree, "project/train.py"), CallGraph()
    call_graph.add(source)
    periods = find_periods(source).values()
    assert {period.is_worth_forcing(call_graph) for period in periods} == {is_forced}


@pytest.mark.parametrize(
    "test, kept",
    [
        ("x.device == y.device and torch.isfinite(loss)", "torch.isfinite(loss)"),
        ("a and (x.is_cuda and b)", "a and b"),
        ("x.is_cuda or a", "True"),
        ("args.device_count > 1", "args.device_count > 1"),
    ],
)
def test_an_assertion_loses_only_its_conditions_about_devices(test, kept):
    assert ast.unparse(without_device_checks(ast.parse(test, mode="eval").body)) == kept


@pytest.mark.parametrize(
    "generator, may_end",
    [
        ("if True:\n  for batch in loader: yield batch", False),
        ("for epoch in range(3):\n  for batch in loader: yield batch", False),
        ("while True:\n  for batch in loader: yield batch", True),
        ("for epoch in itertools.count():\n  yield from loader", True),
    ],
)
def test_a_pass_is_not_cut_short_if_next_would_then_fail(generator, may_end):
    data, train = Path("data.py").absolute(), Path("train.py").absolute()
    data.write_text(f"def batches():\n {generator}\n")
    train.write_text("batch = next(stream)\nfor batch in stream: pass  # next\n")
    assert may_end_pass((Location(str(data), 3), Location(str(train), 1))) == may_end
    assert may_end_pass((Location(str(data), 3), Location(str(train), 2)))


def test_a_layers_cost_is_its_number_of_multiply_adds():
    linear, convolution = nn.Linear(3, 5), nn.Conv2d(2, 4, 3)
    assert layer_cost(linear, linear(torch.ones(7, 11, 3))) == 7 * 11 * 3 * 5
    assert layer_cost(convolution, convolution(torch.ones(1, 2, 8, 8))) == 6 * 6 * 4 * 2 * 9


def test_a_costly_model_gets_fewer_steps_and_a_second_run_gets_more():
    def steps(cost, factor=1):
        return next(n for n in range(10_000) if EPOCH.is_spent(n, n * cost, factor))

    assert [steps(1), steps(EPOCH.cost / 10), steps(1e15)] == [EPOCH.most, 10, EPOCH.least]
    assert steps(1, RELAXED_FACTOR) == EPOCH.most * RELAXED_FACTOR


@pytest.mark.slow
def test_a_run_ends_at_a_fixed_step_and_a_periodic_save_is_reached():
    """Rank 0 runs the wrapper alone, which is harmless except when DDP rebuilds its buckets."""
    script = write_script("""
        for step in range(5000):
            if step % 2000 == 0 and rank == 0:
                with torch.no_grad():
                    model(torch.randn(8, 4))
                if step > 0:
                    torch.save(net.state_dict(), "net.pt")
            train_step()
    """)
    with record_run(plan_for(script)) as run:
        assert run.all_ranks_succeeded
        assert len(run.steps) == RUN.most + 1
        assert run.ranks[0].events_of(CheckpointSaved)


@pytest.mark.slow
def test_a_loop_that_cannot_be_shortened_stops_at_a_fixed_step():
    script = write_script("any(map(lambda _: train_step() is None, range(10**9)))")
    with record_run(plan_for(script)) as run:
        assert run.stop_reason is StopReason.STEP_LIMIT
        assert [rank.note("step limit").steps for rank in run.ranks] == [2 * RUN.most] * 2


def test_a_rule_is_not_passed_if_a_branch_that_was_never_taken_could_break_it():
    script = write_script("""
        for step in range(5000):
            loss = train_step()
            if step == 3000 and rank == 0:
                dist.barrier()
            if step == 4000:
                torch.save(net.state_dict(), "late.pt")
            if loss > 1e9:
                break
        if rank == 0:
            torch.save(net.state_dict(), "net.pt")
    """)
    report = check_script(script, nodes=1)
    assert "which calls a collective" in unchecked(report)["mismatched-collectives"]
    assert "which saves a checkpoint" in unchecked(report)["several-writers"]
    assert "uneven-steps" not in report["passed"]
    assert f"Passed (for {RUN.most + 1} of at most 5,000 steps): replicas-differ" in str(report)


@pytest.mark.slow
def test_a_branch_that_is_harmless_or_stays_shut_does_not_matter():
    script = write_script("""
        for step in range(5000):
            train_step()
            if profile and step > 3000:
                dist.barrier()
            if rank == 0 and step == 4000:
                torch.save(net.state_dict(), "late.pt")
            if step >= 4500:
                break
        if rank == 0:
            torch.save(net.state_dict(), "net.pt")
    """)
    report = check_script(script, nodes=1)
    expected = {"mismatched-collectives", "uneven-steps", "several-writers"}
    assert expected <= set(report["passed"]), str(report)


@pytest.mark.slow
def test_a_crash_in_a_forced_branch_is_blamed_on_the_checker_and_the_second_run_is_explained():
    script = write_script("""
        losses = []
        for step in range(10):
            losses.append(train_step())
            if (step + 1) % 8 == 0:
                dist.all_reduce(torch.tensor(losses[-8]))
    """)
    report = check_script(script, nodes=1)
    assert report.exit_code == 0, str(report)
    assert "run a second time" in one_line(report) and "periodic branch at" in one_line(report)
    assert "Passed (for the whole run of 10 steps)" in str(report)


@pytest.mark.slow
def test_exit_handlers_run_before_multiprocessing_closes_its_queues():
    script = write_script("""
        import multiprocessing

        queue = multiprocessing.Queue()
        atexit.register(lambda: (queue.put(None), queue.get(), queue.get()))
        queue.put(train_step())
    """)
    with record_run(plan_for(script, timeout=60)) as run:
        assert run.stop_reason is StopReason.EXITED


@pytest.mark.slow
def test_a_check_that_times_out_after_some_steps_exits_2():
    check_script(write_script(""), nodes=1)  # Warm up, so that start-up does not use up the time.
    report = check_script(write_script("train_step()\ntime.sleep(600)"), nodes=1, timeout=3)
    assert report.exit_code == 2 and "--timeout" in str(report), str(report)


def test_a_later_run_gets_only_the_time_that_is_left():
    Path("train.py").write_text("import time; time.sleep(600)")
    first = plan_for(Path("train.py").absolute(), timeout=600)
    first.history.deadline = 1  # Long ago.
    with record_run(replace(first, purpose="to test resuming")) as run:
        assert run.stop_reason is StopReason.TIMEOUT
    assert first.history.timed_out and first.history.purposes == ["to test resuming"]


@pytest.mark.parametrize(
    "status, is_hung", [(psutil.STATUS_RUNNING, False), (psutil.STATUS_SLEEPING, True)]
)
def test_a_rank_that_gets_no_cpu_time_is_not_hung(status, is_hung, monkeypatch):
    checked = job.CheckedJob(plan_for(Path("train.py")), ScratchDir(Path.cwd()))
    rank = SimpleNamespace(last_event=lambda event_type: None, is_waiting=True, position=0)
    monkeypatch.setattr(checked.logs, "initialized", lambda: [rank])
    monkeypatch.setattr(checked.logs, "ranks", list)
    checked.process_tree = {1: SimpleNamespace(status=lambda: status, cpu_times=lambda: (0, 0))}
    verdicts = [checked.is_hung() for _ in range(200)]
    checked.close()
    assert not verdicts[0] and verdicts[-1] == is_hung


@pytest.mark.slow
@pytest.mark.parametrize("limit, hangs", [(10**6, True), (50, False)])
def test_unequal_loaders_hang_unless_a_limit_can_end_the_epoch_first(limit, hangs):
    edits = UNEVEN_SHARDS | {
        "make_data(512)": "make_data(3201)",
        "inputs, labels in loader:": "step, (inputs, labels) in enumerate(loader):",
        "optimizer.step()": f"optimizer.step()\nif step >= {limit}:\n    break",
    }
    Path("train.py").write_text(edited("classic", edits))
    report = check_script("train.py", nodes=1)
    assert [finding["rule"] for finding in report["findings"]] == ["uneven-steps"] * hangs
    assert hangs or "may stop them together" in unchecked(report)["uneven-steps"]


@pytest.mark.slow
@pytest.mark.parametrize("samples, rules", [(48, ["same-order"]), (32, [])])
def test_an_epoch_of_one_batch_must_not_always_drop_the_same_samples(samples, rules):
    edits = {
        "make_data(512)": f"make_data({samples})",
        "pin_memory=True": "drop_last=True",
        "sampler.set_epoch(epoch)": "",
    }
    Path("train.py").write_text(edited("classic", edits))
    report = check_script("train.py", nodes=1)
    assert [finding["rule"] for finding in report["findings"]] == rules, str(report)
    assert rules or unchecked(report)["same-order"] == "an epoch is a single batch"


LIGHTNING = """
import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch.utils.data import DataLoader

class Line(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return (self.net(batch) - 1).square().mean()

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

L.seed_everything(0)
stop = EarlyStopping("loss", patience=500)
trainer = L.Trainer(devices=2, strategy="ddp", max_epochs=1000, logger=False, callbacks=[stop])
trainer.fit(Line(), DataLoader(torch.randn(1600, 4), 8, True), DataLoader(torch.randn(16, 4), 8))
"""
HUGGING_FACE = """
import torch
from transformers import Trainer, TrainingArguments

class Line(torch.nn.Linear):
    def forward(self, x):
        return {"loss": (super().forward(x) - 1).square().mean()}

torch.manual_seed(0)
data = [{"x": x} for x in torch.randn(3200, 4)]
args = TrainingArguments("out", num_train_epochs=1000, gradient_accumulation_steps=2, report_to=[])
Trainer(Line(4, 1), args, train_dataset=data).train()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "library, text",
    [("lightning", LIGHTNING), ("transformers", HUGGING_FACE)],
    ids=["lightning", "transformers"],
)
def test_a_librarys_trainer_finishes_and_saves(library, text):
    require(find_spec(library), library)
    Path("train.py").write_text(text)
    report = check_script("train.py", nodes=1)
    assert report.exit_code == 0 and not report["findings"], str(report)
    expected = {"mismatched-collectives", "uneven-steps", "several-writers", "same-order"}
    assert expected | {"differs-from-one-process"} <= set(report["passed"]), str(report)
    assert f"Passed (for {RUN.most} of 100,000 steps, in 10 of 1,000 epochs)" in str(report)


@pytest.mark.slow
def test_a_reader_that_has_left_causes_no_traceback():
    Path("train.py").touch()
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, redirect_stdout(pipe), pytest.raises(SystemExit) as stopped:
        main(["check", "--nodes=1", "train.py"])
    assert stopped.value.code == 2
