"""Choosing a device, and leaving an NCCL group, on simulated GPUs."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from ddp_tutorial import UsageError, fit, launch, process_group
from ddp_tutorial.lab import single_process
from ddp_tutorial.world import all_gather_via_store, on_rank_0
from support.gpus import OLD_DRIVER, pretend_gpus
from support.training import outcomes, tiny


@pytest.fixture(autouse=True)
def no_gpu_is_hidden(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def chosen_device(cards, driver_error=None, device="auto"):
    touched = pretend_gpus(*cards, driver_error=driver_error)
    with process_group(device=device) as world:
        return str(world.device), touched


def test_each_rank_probes_only_its_own_gpu():
    assert launch(chosen_device, ["A100"] * 3) == [("cuda:0", {0}), ("cuda:1", {1})]


def test_ranks_that_would_share_a_gpu_probe_none():
    assert launch(chosen_device, ["A100"] * 2, nprocs=3) == [("cpu", set())] * 3


@pytest.mark.parametrize(
    "second_card, driver_error, cause, fix",
    [
        ("A100", OLD_DRIVER, "the NVIDIA driver is too old for this torch (CUDA 13.0)", "/cu126"),
        ("V100", None, "the V100 is too old for this torch", "cuda12.6-cudnn9-runtime"),
        ("RTX 5090", None, "has no kernels for the RTX 5090", "a newer CUDA"),
        ("busy H100", None, "busy or unavailable)", "nvidia-smi"),
    ],
)
def test_one_unusable_gpu_makes_all_ranks_use_the_cpu(
    second_card, driver_error, cause, fix, capsys
):
    cards = ["A100", second_card]
    assert [device for device, _ in launch(chosen_device, cards, driver_error)] == ["cpu", "cpu"]
    (message,) = capsys.readouterr().out.splitlines()
    assert "All ranks use the CPU" in message and cause in message and fix in message
    for error in outcomes(lambda: chosen_device(cards, driver_error, device="cuda"), 2):
        assert error.startswith("UsageError") and cause in error


def test_a_single_process_probes_its_gpu_too():
    def device_with(card):
        pretend_gpus(card)
        return single_process().device.type

    assert launch(device_with, "A100", nprocs=1) == ["cuda"]
    assert launch(device_with, "V100", nprocs=1) == ["cpu"]


def test_an_all_gather_reads_the_store_twice_per_rank():
    store, size, reads = dist.HashStore(), 40, []

    class CountingStore:
        add, set = store.add, store.set

        def get(self, key):
            reads.append(key)
            return store.get(key)

    with ThreadPoolExecutor(size) as ranks:
        for call in range(2):
            values = [{"rank": rank, "call": call} for rank in range(size)]
            seen = ranks.map(
                lambda value: all_gather_via_store(CountingStore(), value["rank"], size, value),
                values,
            )
            assert set(map(json.dumps, seen)) == {json.dumps(values)}
    assert len(reads) == 2 * 2 * size


def fail_alone():
    raise ValueError("on this rank")


def reject_together():
    def reject():
        raise UsageError("no")

    on_rank_0(reject)


def stop_together():
    def ask_to_stop(epoch, result):
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    fit(*tiny(), epochs=2, global_batch_size=8, on_epoch=ask_to_stop)


@pytest.mark.parametrize(
    "action, error, aborts",
    [(fail_alone, ValueError, 1), (reject_together, UsageError, 0), (stop_together, SystemExit, 0)],
)
def test_a_new_nccl_group_can_be_created_after_an_error(action, error, aborts):
    def join_twice():
        pretend_gpus("A100", "A100")
        abort, calls = dist.distributed_c10d._abort_process_group, []
        dist.distributed_c10d._abort_process_group = lambda: calls.append(abort())
        with pytest.raises(error), process_group(device="cuda"):
            # The simulated NCCL group is really gloo, which must outlive the peer's barrier.
            group = dist.group.WORLD
            action()
        with process_group(device="cuda"):
            total = torch.ones(1)
            dist.all_reduce(total)
        del group
        return len(calls), total.item()

    assert launch(join_twice, timeout=120) == [(aborts, 2)] * 2
