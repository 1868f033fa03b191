"""`launch`, `fit` and the numbered scripts on a GPU. CI runs the `warm` tests on the stand-in."""

import os
import shutil
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torchvision.models import resnet50

from ddp_tutorial import RankError, evaluate, fit, launch, load_images, make_model, process_group
from ddp_tutorial.launching.shell import run
from ddp_tutorial.training import metrics
from support import SCRIPTS, accuracy, load, script_main, torchrun
from support.templates import (
    AFTER_STEP,
    kill_rank_1_once,
    sharing_the_gpu,
    two_nodes,
    two_restarting_nodes,
)


@pytest.mark.warm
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


@pytest.mark.warm
@pytest.mark.gpu(1)
def test_a_new_nccl_group_can_start_after_an_error():
    def join_twice():
        with pytest.raises(ZeroDivisionError), process_group(device="cuda"):
            print(1 / 0)
        with process_group(device="cuda"):
            return dist.get_backend()

    assert launch(join_twice, nprocs=1, timeout=120) == ["nccl"]


@pytest.mark.gpu(1)
def test_the_doctor_tries_the_gpu_and_reads_nccls_log(monkeypatch):
    if "STAND_IN_GPUS" in os.environ or not shutil.which("ddp-tutorial", path=sys.prefix + "/bin"):
        pytest.skip("needs the real NCCL, and the package installed")
    assert f"ok   GPUs        {torch.cuda.get_device_name(0)}" in run("ddp-tutorial doctor")
    monkeypatch.delenv("NCCL_DEBUG", raising=False)
    output = torchrun(1, "-m", "ddp_tutorial", "doctor")
    assert "over nccl" in output and "see NCCL's log" not in output


@pytest.mark.warm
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


def fit_on_gpus(epochs, **options):
    if "STAND_IN_GPUS" in os.environ:  # The interval is in seconds, and stand-in steps are slow.
        metrics.SECONDS_BETWEEN_SYNCS *= 100
    with process_group(device="cuda") as world:
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Dropout(0.1), make_model()).to(world.device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9, fused=True)
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            log = fit(
                model, load_images(), optimizer, epochs=epochs, global_batch_size=16, **options
            )
        torch.cuda.set_sync_debug_mode("default")
        syncs = sum("synchroniz" in str(warning.message) for warning in caught)
        return model.state_dict(), evaluate(model, load_images(split="test")), syncs / len(log)


@pytest.mark.parametrize(
    "ranks, precision, workers",
    [
        pytest.param(1, "fp32", 0, marks=pytest.mark.gpu(1)),
        pytest.param(1, "bf16", 2, marks=[pytest.mark.gpu(1), pytest.mark.warm]),
        pytest.param(1, "fp16", 0, marks=pytest.mark.gpu(1)),
        pytest.param(2, "fp32", 0, marks=pytest.mark.gpu(2)),
        pytest.param(2, "bf16", 2, marks=pytest.mark.gpu(2)),
        pytest.param(2, "fp16", 0, marks=[pytest.mark.gpu(2), pytest.mark.warm]),
    ],
)
def test_fit_learns_rarely_synchronizes_and_resumes(ranks, precision, workers):
    options = {"precision": precision, "num_workers": workers, "clip_norm": 1.0}
    epochs = 2 if "STAND_IN_GPUS" in os.environ else 4  # The stand-in is slow.

    def train(epochs, out=None):
        return launch(lambda: fit_on_gpus(epochs, out=out, **options), nprocs=ranks)[0]

    weights, result, syncs_per_step = train(epochs)
    assert result.accuracy > 0.7 and 0 < syncs_per_step < 0.5
    train(epochs // 2, out="out")
    resumed, _, _ = train(epochs, out="out")
    torch.testing.assert_close(resumed, weights, atol=1e-4, rtol=0)


@pytest.mark.warm
@pytest.mark.gpu(1)
@pytest.mark.parametrize("precision, tolerance", [("fp32", 1e-4), ("fp16", 1e-2)])
def test_padded_batches_train_on_the_gpu_as_on_the_cpu_with_few_syncs(precision, tolerance):
    def collate(texts):
        tokens = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
        return {"tokens": tokens, "labels": tokens.where(tokens > 0, -100)}

    def run(device):
        with process_group(device=device) as world:
            torch.manual_seed(0)
            texts = [torch.randint(1, 9, (2 + number % 11,)) for number in range(800)]
            model = torch.nn.Sequential(torch.nn.Embedding(9, 16), torch.nn.Linear(16, 9))
            model.to(world.device)
            scale = torch.nn.Parameter(torch.ones((), device=world.device))
            optimizer = torch.optim.SGD([*model.parameters(), scale], 0.01, 0.9, fused=True)

            def batch_loss(model, batch):
                logits, labels = (model(batch["tokens"]) * scale).mT, batch["labels"]
                total = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
                return total, (labels != -100).sum()

            options = {"collate_fn": collate, "batch_loss": batch_loss}
            settings = {"epochs": 2, "global_batch_size": 8, "accumulation_steps": 2, **options}
            if device == "cuda":
                settings["precision"] = precision
                torch.cuda.set_sync_debug_mode("warn")
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                log = fit(model, texts, optimizer, **settings)
            assert sum("synchroniz" in str(warning.message) for warning in caught) < len(log) / 2
            return model.state_dict(), scale.item(), evaluate(model, texts, **options).loss

    on_gpu, on_cpu = (launch(run, device, nprocs=1)[0] for device in ("cuda", "cpu"))
    torch.testing.assert_close(on_gpu, on_cpu, atol=tolerance, rtol=0)


@pytest.mark.gpu(1)
@pytest.mark.parametrize("precision, dtype", [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_a_resnet_50_learns_in_low_precision(precision, dtype):
    side, width = (16, 1) if "STAND_IN_GPUS" in os.environ else (224, 64)  # CPUs are slow at fp16.

    def train():
        with process_group(device="cuda") as world:
            torch.manual_seed(0)
            labels = torch.arange(16) % 2
            images = torch.randn(16, 3, side, side) + labels.view(-1, 1, 1, 1)
            model = resnet50(num_classes=2, zero_init_residual=True, width_per_group=width)
            model.to(world.device)
            seen = set()
            model.conv1.register_forward_hook(lambda _, inputs, output: seen.add(output.dtype))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9, fused=True)
            data = torch.utils.data.TensorDataset(images, labels)
            log = fit(model, data, optimizer, epochs=16, global_batch_size=16, precision=precision)
            return [step["loss"] for step in log], seen, model.state_dict()

    ((losses, seen, weights),) = launch(train, nprocs=1)
    assert seen == {dtype} and losses[-1] < losses[0] / 2
    assert all(weight.isfinite().all() and weight.dtype != dtype for weight in weights.values())


@pytest.mark.gpu(1)
def test_fit_on_two_nccl_ranks_resumes_exactly_after_a_kill():
    # Give each rank its own hostname, or process_group would notice that they share a GPU.
    own_host = "import os, runpy, socket; socket.gethostname = lambda: os.environ['NCCL_HOSTID']"
    script = f"runpy.run_path({str(SCRIPTS / '06_fault_tolerance.py')!r}, run_name='__main__')"
    hook = AFTER_STEP.format(statement=kill_rank_1_once(after=25))
    Path("train.py").write_text("\n".join([own_host, hook, script]))
    options = "train.py", 3, "--save_every_steps", 7, "--device", "cuda", "--out"
    output = run(*sharing_the_gpu(two_restarting_nodes(*options, "out")), timeout=200)
    assert "after step 21" in output and output.count("Backend: nccl") == 4
    run(*sharing_the_gpu(two_nodes(*options, "uninterrupted")), timeout=120)
    resumed, uninterrupted = (
        load(f"{name}/snapshot.pt")["model"] for name in ("out", "uninterrupted")
    )
    torch.testing.assert_close(resumed, uninterrupted, atol=0, rtol=0)
