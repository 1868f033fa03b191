"""`ddp-tutorial doctor`, on healthy machines and on simulated broken ones."""

import os
import platform
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ddp_tutorial import RankError, doctor, launch
from ddp_tutorial.cluster import preflight
from ddp_tutorial.course import gpus
from ddp_tutorial.lab import run, usable_gpus
from ddp_tutorial.launching import launcher
from support import require, words
from support.gpus import OLD_DRIVER, pretend_gpus


def test_a_healthy_machine(cli):
    code, out, _ = cli("doctor")
    assert code == 0
    for topic in ("torch", "cores", "memory", "GPUs", "backends", "host name", "1 + 2 = 3"):
        assert topic in out


def test_each_finding_has_its_fix(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(doctor, "usable_cores", lambda: 1)
    monkeypatch.setattr(doctor, "usable_memory", lambda: 2**30)
    monkeypatch.setattr(doctor, "SHARED_MEMORY", tmp_path / "none")
    monkeypatch.setattr(doctor, "sum_over_ranks", lambda device: (2, "gloo"))
    code, out, _ = cli("doctor")
    lines = out.splitlines()
    flagged = [n for n, line in enumerate(lines) if line.startswith(("note", "FAIL"))]
    assert code == 1
    assert {lines[n].split()[1] for n in flagged} >= {"cores", "memory", "/dev/shm", "all-reduce"}
    assert all(lines[n + 1].strip().startswith("Fix: ") for n in flagged)


@pytest.fixture
def machine_with(monkeypatch):
    """Return a function that makes the doctor's ranks see simulated GPUs."""

    def install(*cards, driver_error=None, nccl_error=None):
        def probe_local_gpu():
            from ddp_tutorial.course.gpus import probe_local_gpu

            pretend_gpus(*cards, driver_error=driver_error)
            return probe_local_gpu()

        def sum_over_ranks(device):
            from ddp_tutorial.doctor import sum_over_ranks

            pretend_gpus(*cards, driver_error=driver_error)
            if nccl_error and device == "cuda":
                raise dist.DistBackendError(nccl_error)
            return sum_over_ranks(device)

        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join("5678"[: len(cards)]))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(gpus, "probe_local_gpu", probe_local_gpu)
        monkeypatch.setattr(doctor, "sum_over_ranks", sum_over_ranks)

    return install


def test_two_working_gpus_get_an_all_reduce_of_their_own(cli, machine_with):
    machine_with("A100", "A100")
    code, out, _ = cli("doctor")
    assert code == 0 and "A100, A100" in out and out.count("1 + 2 = 3") == 2


@pytest.mark.parametrize(
    "card, driver_error, cause",
    [("A100", OLD_DRIVER, "the NVIDIA driver is too old"), ("V100", None, "the V100 is too old")],
)
def test_an_unusable_gpu_is_a_note_with_its_cause(card, driver_error, cause, cli, machine_with):
    machine_with(card, card, driver_error=driver_error)
    code, out, _ = cli("doctor")
    assert code == 0 and out.count(f"note GPUs        {cause}") == 1
    assert "cu126" in out and "firewall" not in out


@pytest.mark.parametrize(
    "cards, still_visible", [(["A100", "A100"], "5,6"), (["V100", "A100"], "6"), (["V100"], "")]
)
def test_a_lesson_hides_the_gpus_that_it_cannot_use(cards, still_visible, machine_with, capsys):
    machine_with(*cards)
    assert usable_gpus() == cards.count("A100")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == still_visible
    assert ("the V100 is too old" in capsys.readouterr().out) == ("V100" in cards)


def nccl_error(last_error):
    return f"NCCL error in: NCCLUtils.cpp:93, unhandled error\nLast error:\n{last_error}"


def test_an_nccl_failure_is_reported_with_its_cause(cli, machine_with):
    machine_with("A100", "A100", nccl_error=nccl_error("Duplicate GPU detected"))
    code, out, _ = cli("doctor")
    message, advice = out.partition("FAIL")[2].splitlines()[:2]
    assert code == 1 and message.endswith("NCCL failed: Duplicate GPU detected") and "MIG" in advice
    assert "1 + 2 = 3 over gloo" in out and "firewall" not in out


@pytest.mark.parametrize(
    "last_error, fix",
    [
        ("Error while creating shared memory segment /dev/shm/nccl-a (size 9637888)", "--shm-size"),
        ("Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000", "MIG"),
        ("Multiple Ranks are using the same GPU/Partition.", "MIG"),
        ("Cuda failure 217 'peer access is not supported'", "NCCL_P2P_DISABLE=1"),
        ("Something new", "NCCL_DEBUG=WARN"),
    ],
)
def test_each_nccl_error_has_its_own_fix(last_error, fix, monkeypatch):
    error = RankError("rank 0 failed first.", 0, nccl_error(last_error))
    monkeypatch.setattr(doctor, "all_reduce_on", raising(error))
    finding = doctor.two_ranks_over_nccl()
    assert finding.fatal and finding.message == f"NCCL failed: {last_error}" and fix in finding.fix


@pytest.mark.parametrize(
    "is_cuda_build, visible, cause",
    [(False, None, "CPU build"), (True, "", "VISIBLE_DEVICES is ''"), (True, None, "--gpus all")],
)
def test_a_driver_with_no_visible_gpu_is_explained(is_cuda_build, visible, cause, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: f"/usr/bin/{name}")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: is_cuda_build)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert cause in str(doctor.why_no_gpu())


def raising(error):
    def fail(*args, **options):
        raise error

    return fail


def test_windows_users_are_told_to_use_wsl(monkeypatch, capsys):
    no_libuv = RuntimeError("use_libuv was requested but PyTorch was built without libuv support")
    platform.platform(terse=True)  # Cache the answer before sys.platform is patched.
    with monkeypatch.context() as windows:
        windows.setattr(launcher, "loopback_store", raising(no_libuv))
        windows.setattr(doctor, "why_no_gpu", lambda: doctor.Finding("GPUs", "none"))
        windows.setattr(sys, "platform", "win32")
        assert not doctor.examine_machine()
    out = capsys.readouterr().out
    assert "FAIL system" in out and "libuv" in out and "firewall" not in out
    assert out.count("WSL 2") == out.count("FAIL")


@pytest.mark.parametrize("is_blocked", [False, True])
def test_a_firewall_is_blamed_only_if_a_plain_connection_fails(is_blocked, cli, monkeypatch):
    monkeypatch.setattr(launcher, "loopback_store", raising(RuntimeError("The store failed.")))
    if is_blocked:
        monkeypatch.setattr(socket, "create_connection", raising(TimeoutError("timed out")))
    code, out, _ = cli("doctor")
    assert code == 1 and "The store failed." in out and ("firewall" in out) == is_blocked


def test_a_loopback_interface_that_is_down():
    require(sys.platform == "linux" and os.geteuid() == 0, "root")
    code = "from ddp_tutorial.doctor import fix_for; print(fix_for(RuntimeError()))"
    assert "ip link set lo up" in run(words("unshare", "--net", sys.executable, "-c", code))


OLD_DRIVER_IN_C = """
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 11080; return 0; }
int nvmlInit(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
"""


@pytest.mark.slow
@pytest.mark.skipif(not (torch.version.cuda and shutil.which("cc")), reason="needs CUDA, and cc")
def test_the_real_cuda_runtime_on_an_old_driver(monkeypatch):
    Path("driver.c").write_text(OLD_DRIVER_IN_C)
    for library in ("libcuda.so.1", "libnvidia-ml.so.1"):
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, "driver.c"], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", os.getcwd())
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    out = run("ddp-tutorial doctor")
    assert "note GPUs        the NVIDIA driver is too old" in out and "firewall" not in out


# These lines follow the format strings in libnccl.
INFINIBAND_LOG = """\
a:7:7 [0] NCCL INFO NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/IB [RO]; OOB eth0:10.0.0.1<0>
a:7:7 [0] NCCL INFO Using network IB
"""
SOCKET_LOG = """\
a:7:7 [0] NCCL INFO NET/IB : No device found.
a:7:7 [0] NCCL INFO NET/Socket : Using [0]eth0:10.0.0.1<0>
a:7:7 [0] NCCL INFO Using network Socket
"""


@pytest.mark.parametrize(
    "log, level, shown",
    [
        (INFINIBAND_LOG, "VERSION", "IB (mlx5_0, mlx5_1)"),
        (SOCKET_LOG, "", "Socket (eth0)"),
        ("a:7:7 [0] NCCL INFO Using network AWS Libfabric\n", "", "AWS Libfabric"),
        (INFINIBAND_LOG, "INFO", "see NCCL's log"),
    ],
    ids=["infiniband", "sockets", "plugin", "the user's own log"],
)
def test_the_preflight_shows_the_network_that_nccl_chose(log, level, shown, monkeypatch, capsys):
    def examine():
        def as_nccl():
            if path := os.environ.get("NCCL_DEBUG_FILE"):
                Path(path).write_text(f"{log}a:7:7 [0] NCCL WARN look here\n")
            return "nccl"

        dist.get_backend = as_nccl
        return preflight.examine_job(), os.environ["NCCL_DEBUG"]

    monkeypatch.setenv("NCCL_DEBUG", level)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert launch(examine, nprocs=1) == [(True, level)]
    out = capsys.readouterr().out
    assert f"  {shown}  " in out and ("look here" in out) == (level != "INFO")
