"""`process_group`, the choice of device, and the count of usable cores."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from ddp_tutorial import RankError, UsageError, launch, machine, process_group
from ddp_tutorial.devices import choose_device
from ddp_tutorial.world import on_rank_0


def infos(*gpus, requested="auto"):
    """One "host:gpu" for each rank; "host:" for a rank that sees none."""
    pairs = [text.split(":") for text in gpus]
    return [
        {"requested": requested, "host": host, "gpu": gpu or None, "index": 0}
        for host, gpu in pairs
    ]


@pytest.mark.parametrize(
    "gpus, kind",
    [
        (["a:0", "a:1", "b:2", "b:3"], "cuda"),  # Also when each sees only its own, as index 0.
        (["a:0", "a:1", "a:0", "a:1"], "cpu"),
        (["a:0", "b:"], "cpu"),
        (["a:", "a:"], "cpu"),
    ],
)
def test_all_ranks_choose_the_same_device_type(gpus, kind, capsys):
    assert {choose_device(infos(*gpus), rank).type for rank in range(len(gpus))} == {kind}
    idle_gpus = kind == "cpu" and gpus != ["a:", "a:"]
    assert capsys.readouterr().out.count("All ranks use the CPU") == idle_gpus


def test_too_few_gpus_is_an_error_on_every_rank():
    for rank in range(4):
        with pytest.raises(UsageError, match="4 ranks on a but 2 GPUs. Use --nproc-per-node=2"):
            choose_device(infos("a:0", "a:1", "a:0", "a:1", requested="cuda"), rank)


def test_ranks_that_request_different_devices_are_rejected():
    def disagree():
        with process_group(device=["cpu", "cuda"][int(os.environ["RANK"])]):
            pass

    with pytest.raises(RankError, match="same --device"):
        launch(disagree)


def test_without_a_launcher_the_world_size_is_1_and_the_group_is_destroyed():
    for _ in range(2):
        with process_group(device="cpu") as world:
            assert (world.rank, world.size, world.local_rank) == (0, 1, 0)
            assert dist.get_backend() == "gloo"
        assert not dist.is_initialized()


@pytest.mark.parametrize(
    "variables, message",
    [
        ({"WORLD_SIZE": "2"}, "RANK is not set"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "MASTER_ADDR is not set"),
        ({"LOCAL_RANK": "first"}, "LOCAL_RANK is 'first'"),
        (
            {"RANK": "2", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": "1"},
            "from 0",
        ),
    ],
)
def test_incomplete_or_invalid_variables_are_named(variables, message, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=message), process_group():
        pass


def test_a_store_can_be_reused_for_a_new_group_whichever_rank_is_late():
    def join_repeatedly():
        totals = []
        for late in (0, 1, 2, 0):
            time.sleep(0.2 * (int(os.environ["RANK"]) == late))
            with process_group(device="cpu"):
                total = torch.ones(1)
                dist.all_reduce(total)
                totals.append(total.item())
        return totals

    assert launch(join_repeatedly, nprocs=3, timeout=60) == [[3] * 4] * 3


def test_on_rank_0_broadcasts_its_result_or_its_error():
    def reject():
        raise UsageError("no")

    def call_on_rank_0():
        with process_group(device="cpu"):
            with pytest.raises(UsageError, match="no"):
                on_rank_0(reject)
            return on_rank_0(os.getpid), os.getpid()

    (shared_0, pid_0), (shared_1, _) = launch(call_on_rank_0)
    assert shared_0 == shared_1 == pid_0


@pytest.mark.parametrize(
    "membership, files, cores",
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/a/cpu.cfs_quota_us": "50000"}, 1),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/a/cpu.cfs_quota_us": "-1"}, 64),
    ],
)
def test_a_containers_quota_limits_the_cores(membership, files, cores, tmp_path, monkeypatch):
    files = {**files, "self": membership, "cpu,cpuacct/a/cpu.cfs_period_us": "100000"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert machine.usable_cores() == cores
