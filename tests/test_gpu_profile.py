"""`ddp-tutorial profile` on a GPU. CI runs these tests on the stand-in."""

import json
from pathlib import Path
from textwrap import indent

import pytest
import torch

from ddp_tutorial import profile_script

pytestmark = pytest.mark.warm
STEPS = 6
# `torch.cuda._sleep` keeps the GPU busy for some clock cycles, and returns at once.
SCRIPT = """\
import os, time, torch, torch.distributed as dist
from torch import nn

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
width = {width}
cycles = {cycles}

class Model(nn.Linear):
    def forward(self, x):
        torch.cuda._sleep(cycles)
        return super().forward(x)

model = nn.parallel.DistributedDataParallel(Model(width, width).to(device), device_ids=[device])
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
x = torch.randn(width, width, device=device)
synchronize = torch.cuda.synchronize
{setup}
for step in range(1000):
    with torch.autocast("cuda", torch.bfloat16, enabled={autocast}):
        loss = model(x).float().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
{after_step}
"""
SLOW_FORWARD = 150_000_000  # Cycles: about 0.1 s.
# Steps 5 to 10 are measured. DDP itself synchronizes in its second step.
FORBID_SYNCS = """\
def forbidden(*args):
    raise AssertionError("synchronized in a measured step")
if step == 3:
    allowed = torch.cuda.synchronize, torch.cuda.Event.synchronize, torch.cuda.Stream.synchronize
    torch.cuda.synchronize = torch.cuda.Event.synchronize = forbidden
    torch.cuda.Stream.synchronize = forbidden
    torch.cuda.set_sync_debug_mode("error")
if step == 9:
    torch.cuda.synchronize, torch.cuda.Event.synchronize, torch.cuda.Stream.synchronize = allowed
    torch.cuda.set_sync_debug_mode("default")
"""


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """The ranks are then forked from a warm process."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def profile(after_step="", *, setup="", width=64, cycles=0, autocast=False, ranks=1, **options):
    after_step = indent(after_step, "    ")
    Path("train.py").write_text(
        SCRIPT.format(
            after_step=after_step, setup=setup, width=width, cycles=cycles, autocast=autocast
        )
    )
    report = profile_script("train.py", nproc_per_node=ranks, steps=STEPS, **options)
    print(report)
    return report


def findings(report):
    """Each rule that was found, with the text of its line."""
    lines = Path("train.py").read_text().splitlines()
    return {each["rule"]: lines[each["line"] - 1].strip() for each in report["findings"]}


def large_width():
    """Large enough for the matrix multiplications to be most of a step."""
    return 768 if "stand-in" in torch.cuda.get_device_name() else 8192


@pytest.mark.gpu(1)
def test_times_are_the_gpus_and_no_measured_step_is_synchronized():
    report = profile(FORBID_SYNCS, cycles=SLOW_FORWARD, trace="traces")
    (row,) = report["table"]
    assert row["device"] == "cuda:0"
    # The host passes through the forward pass at once, and waits nowhere.
    assert row["forward"] > 0.03 and row["forward"] > report["step_seconds"] / 2
    assert row["gpu_busy"] > 0.5
    assert 3 * 64 * 64 * 4 <= row["peak_memory"] < 200 * 2**20  # A process's RAM would be more.
    assert "busy" in str(report)
    assert not {"host-sync", "fp32"} & findings(report).keys()
    assert json.loads(Path("traces/rank0.json").read_text())["traceEvents"]


@pytest.mark.gpu(2)
def test_each_rank_is_timed_on_its_own_gpu():
    report = profile(setup="cycles *= 2 * dist.get_rank()", cycles=SLOW_FORWARD, ranks=2)
    first, second = report["table"]
    assert (first["device"], second["device"]) == ("cuda:0", "cuda:1")
    assert second["forward"] > first["forward"] + 0.03
    assert second["gpu_busy"] > first["gpu_busy"]


@pytest.mark.gpu(1)
def test_fp32_is_found_and_is_gone_under_autocast():
    report = profile(width=large_width())
    assert findings(report)["fp32"] == "loss = model(x).float().mean()"
    assert "tensor cores unused" in " ".join(str(report).split())
    assert "fp32" not in findings(profile(width=large_width(), autocast=True))


@pytest.mark.gpu(1)
@pytest.mark.parametrize(
    "setting",
    [
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    ],
    ids=["old", "new"],
)
def test_tf32_is_recognized_by_either_api(setting):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a GPU with TF32")
    report = profile(setup=setting, width=large_width())
    assert "tensor cores in TF32" in " ".join(str(report).split())


@pytest.mark.gpu(1)
@pytest.mark.parametrize("line", ["loss.item()", "synchronize()"], ids=["item", "alias"])
def test_a_sync_in_each_step_is_found_at_its_line(line):
    # The host's sleep could overlap with the GPU's work, if the host did not wait first.
    report = profile(f"{line}\ntime.sleep(0.05)", cycles=SLOW_FORWARD)
    assert findings(report)["host-sync"] == line
    assert report["table"][0]["gpu_busy"] < 0.9


@pytest.mark.gpu(1)
def test_an_occasional_sync_is_no_finding():
    report = profile("if step % 4 == 0: loss.item()\ntime.sleep(0.05)", cycles=SLOW_FORWARD)
    assert report["table"][0]["gpu_busy"]
    assert "host-sync" not in findings(report)


BROKEN_TRACES = {
    "cannot-start": ("torch.profiler.profile.start = lambda self: 1 / 0", ""),
    "cannot-stop": ("torch.profiler.profile.stop = lambda self: 1 / 0", ""),
    "no-kernels": (
        "create = torch.profiler.profile.__init__\n"
        "torch.profiler.profile.__init__ = lambda self, activities, **options: "
        "create(self, activities=activities[:1], **options)",
        "",
    ),
    "script-fails": ("", "if step == 10: raise MemoryError"),
    "script-profiles": ("", "if step == 10:\n    with torch.profiler.profile(): x + 1"),
}


@pytest.mark.gpu(1)
@pytest.mark.parametrize("case", BROKEN_TRACES)
def test_the_timings_survive_a_trace_that_fails(case):
    setup, after_step = BROKEN_TRACES[case]
    report = profile(after_step, setup=setup)
    (row,) = report["table"]
    assert report["steps"] == STEPS
    assert row["forward"] > 0
    assert row["gpu_busy"] is None
