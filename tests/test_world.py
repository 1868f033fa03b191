import os
import time

import pytest
import torch
import torch.distributed as dist

from ddp_tutorial import RankError, UsageError, launch, machine, process_group
from ddp_tutorial.devices import choose_device
from ddp_tutorial.world import on_rank_0


def offers(*gpus, wanted="auto"):
    """One "host:gpu" for each rank; "host:" for a rank that sees none."""
    pairs = [text.split(":") for text in gpus]
    return [{"wanted": wanted, "host": h, "gpu": g or None, "index": 0} for h, g in pairs]


@pytest.mark.parametrize(
    "gpus, kind",
    [
        (["a:0", "a:1", "b:2", "b:3"], "cuda"),  # Also when each sees only its own, as index 0.
        (["a:0", "a:1", "a:0", "a:1"], "cpu"),
        (["a:0", "b:"], "cpu"),
        (["a:", "a:"], "cpu"),
    ],
)
def test_all_ranks_choose_alike(gpus, kind, capsys):
    assert {choose_device(offers(*gpus), rank).type for rank in range(len(gpus))} == {kind}
    idle_gpus = kind == "cpu" and gpus != ["a:", "a:"]
    assert capsys.readouterr().out.count("All ranks use the CPU") == idle_gpus


def test_too_few_gpus_is_an_error_on_every_rank():
    for rank in range(4):
        with pytest.raises(UsageError, match="4 ranks on a but 2 GPUs. Use --nproc-per-node=2"):
            choose_device(offers("a:0", "a:1", "a:0", "a:1", wanted="cuda"), rank)


def test_nodes_that_ask_for_different_devices_are_refused():
    def disagree():
        with process_group(device=["cpu", "cuda"][int(os.environ["RANK"])]):
            pass

    with pytest.raises(RankError, match="same --device"):
        launch(disagree)


def test_without_a_launcher_the_world_is_one_and_ends_cleanly():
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
def test_half_set_variables(variables, message, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=message), process_group():
        pass


def test_a_used_store_serves_a_new_group_whichever_rank_is_late():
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


def test_rank_0_shares_its_result_and_its_refusal():
    def refuse():
        raise UsageError("no")

    def ask():
        with process_group(device="cpu"):
            with pytest.raises(UsageError, match="no"):
                on_rank_0(refuse)
            return on_rank_0(os.getpid), os.getpid()

    (shared_0, pid_0), (shared_1, _) = launch(ask)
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
