"""What a real GPU rejects. These tests also run under the CUDA stand-in, to keep it realistic."""

import os
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from ddp_tutorial import launch, process_group

pytestmark = pytest.mark.warm


def gpu(*shape):
    return torch.ones(*shape, device="cuda")


def count_syncs(action):
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing CUDA" in str(warning.message) for warning in caught)


@pytest.mark.gpu(1)
def test_the_cpu_and_a_gpu_do_not_mix():
    layer, labels = nn.Linear(2, 2).cuda(), torch.tensor([0, 1])
    layer(gpu(2, 2)).sum().backward()
    for mixed in (
        lambda: layer(torch.ones(2, 2)),
        lambda: nn.Linear(2, 2)(gpu(2, 2)),
        lambda: nn.functional.cross_entropy(layer(gpu(2, 2)), labels),
        lambda: layer.bias.grad + torch.ones(2),
        lambda: torch.cat([gpu(3)[1:], torch.ones(2)]),
        lambda: labels[gpu(1).long()],
    ):
        with pytest.raises(RuntimeError, match="device"):
            mixed()
    with pytest.raises(TypeError):
        gpu(2).numpy()
    assert (gpu(2)[labels] * torch.tensor(3.0)).cpu().numpy().tolist() == [3, 3]


@pytest.mark.gpu(1)
def test_a_move_is_a_copy_and_a_file_remembers_its_device():
    original = torch.zeros(2)
    moved = original.to("cuda").add_(1)
    assert original.is_cpu and original.tolist() == [0, 0] and moved.device.index == 0
    torch.save(moved, "tensor.pt")
    assert torch.load("tensor.pt").is_cuda and torch.load("tensor.pt", map_location="cpu").is_cpu


@pytest.mark.gpu(1)
def test_a_gpu_has_its_own_rng():
    on_cpu, on_gpu = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = (nn.functional.dropout(gpu(99)) for _ in range(2))
    assert torch.equal(torch.get_rng_state(), on_cpu) and not torch.equal(first, second)
    torch.cuda.set_rng_state(on_gpu)
    assert torch.equal(nn.functional.dropout(gpu(99)), first)


@pytest.mark.gpu(1)
def test_reading_a_value_synchronizes_and_queueing_work_does_not():
    values, pinned = gpu(4), torch.ones(4).pin_memory()
    for read_value in (
        lambda: values.sum().item(),
        lambda: bool(values[0] > 0),
        lambda: values.cpu(),
        lambda: values[values > 0],
        lambda: torch.tensor([1.0], device="cuda"),
    ):
        assert count_syncs(read_value) > 0
    assert count_syncs(lambda: (values * 2).sum() + pinned.to("cuda", non_blocking=True)) == 0


@pytest.mark.gpu(1)
@pytest.mark.filterwarnings("ignore:.*no accelerator is found")  # Only the stand-in causes this.
def test_memory_is_pinned_only_on_request():
    values = torch.ones(4)
    assert values.pin_memory().is_pinned() and not values.is_pinned()
    for pin_memory in (True, False):
        (batch,) = DataLoader(values, batch_size=4, pin_memory=pin_memory)
        assert batch.is_pinned() == pin_memory
        assert not batch.cuda().is_pinned()


one_and_two = pytest.mark.parametrize(
    "ranks", [pytest.param(n, marks=pytest.mark.gpu(n)) for n in (1, 2)]
)


@one_and_two
def test_nccl_rejects_a_cpu_tensor(ranks):
    def reduce_both():
        with process_group(device="cuda"):
            with pytest.raises(RuntimeError, match="No backend type associated"):
                dist.all_reduce(torch.ones(1))
            dist.all_reduce(total := gpu(1))
            return total.item()

    assert launch(reduce_both, nprocs=ranks, timeout=120) == [ranks] * ranks


@one_and_two
def test_a_group_with_both_backends_sends_cpu_data_without_synchronizing(ranks):
    def communicate(backend):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group(backend, device_id=device)
        totals = [gpu(1)] if backend == "nccl" else [gpu(1), torch.ones(1)]
        tensor_syncs = count_syncs(lambda: [dist.all_reduce(total) for total in totals])
        object_syncs = count_syncs(lambda: dist.all_gather_object([None] * ranks, "value"))
        assert [total.item() for total in totals] == [ranks] * len(totals)
        assert dist.get_backend() == backend
        dist.destroy_process_group()
        return tensor_syncs > 0, object_syncs > 0

    for backend, expected in {"cpu:gloo,cuda:nccl": (False, False), "nccl": (False, True)}.items():
        assert launch(communicate, backend, nprocs=ranks, timeout=120) == [expected] * ranks


@pytest.mark.gpu(2)
def test_two_gpus_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        gpu(2) + torch.ones(2, device="cuda:1")
