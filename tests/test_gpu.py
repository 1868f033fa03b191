import pytest
import torch
import torch.distributed as dist

from ddp_tutorial import RankError, launch, process_group
from support import SCRIPTS, accuracy, load, script_main, torchrun


@pytest.mark.gpu(1)
def test_ranks_use_cuda_after_the_kernel_has_and_return_cpu_tensors():
    ones = torch.ones(2, device="cuda")

    def double():
        with process_group() as world:
            dist.all_reduce(ones)
            return dist.get_backend(), world.device, ones * 2

    ((backend, device, result),) = launch(double, nprocs=1)
    assert (backend, device, result.device.type) == ("nccl", torch.device("cuda", 0), "cpu")
    assert result.tolist() == [2, 2]


@pytest.mark.gpu(1)
def test_more_ranks_than_gpus(capsys):
    ranks, main = torch.cuda.device_count() + 1, script_main("04_multi_gpu.py")
    with pytest.raises(RankError, match=f"{ranks} ranks on .* Use --nproc-per-node={ranks - 1}"):
        launch(main, "--device", "cuda", nprocs=ranks)
    launch(main, 1, nprocs=ranks)
    assert "All ranks use the CPU" in capsys.readouterr().out


@pytest.mark.parametrize("ranks", [pytest.param(n, marks=pytest.mark.gpu(n)) for n in (1, 2)])
def test_script_04_trains_over_nccl(ranks):
    output = torchrun(ranks, SCRIPTS / "04_multi_gpu.py", "--device", "cuda", "--out", "out")
    assert f"Backend: nccl | Device: cuda:{ranks - 1}" in output and accuracy(output) >= 0.75
    assert {tensor.device.type for tensor in load("out/checkpoint.pt").values()} == {"cpu"}
