"""`fit` and the templates beside a plain loop and Accelerate: a ResNet-50 in fp32 on one GPU.

python benchmarks/gpu_speed.py [ROUNDS]

All get the same model, Dataset, batch and optimizer, and no loader workers. A hook on the optimizer
times the same steps of each, so starting up, evaluating and saving are not measured.
"""

import importlib.util
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import resnet50

from ddp_tutorial import fit, launch

TEMPLATES = Path(__file__).parents[1] / "scripts/templates"
IS_SIMULATED = "STAND_IN_GPUS" in os.environ
IMAGE_SIZE, BATCH, WARM_UP, STEPS = (32, 4, 1, 4) if IS_SIMULATED else (224, 32, 15, 65)
LR = 0.001


class FromBytes(nn.Module):
    def forward(self, pixels):
        return pixels / 255


def build_model():
    return nn.Sequential(FromBytes(), resnet50(num_classes=10))


def build_data():
    pixels = torch.randint(256, (STEPS * BATCH, 3, IMAGE_SIZE, IMAGE_SIZE), dtype=torch.uint8)
    labels = torch.randint(10, (len(pixels),))
    return TensorDataset(pixels, labels), TensorDataset(pixels[:BATCH], labels[:BATCH])


def model_and_optimizer():
    model = build_model().cuda()
    return model, torch.optim.SGD(model.parameters(), lr=LR, momentum=0.9)


def one_epoch(model, optimizer, loader, backward=torch.Tensor.backward):
    for inputs, labels in loader:
        optimizer.zero_grad()
        backward(nn.functional.cross_entropy(model(inputs.cuda()), labels.cuda()))
        optimizer.step()


def plain_loop():
    one_epoch(*model_and_optimizer(), DataLoader(build_data()[0], BATCH, shuffle=True))


def with_accelerate():
    from accelerate import Accelerator

    accelerator, loader = Accelerator(), DataLoader(build_data()[0], BATCH, shuffle=True)
    one_epoch(*accelerator.prepare(*model_and_optimizer(), loader), accelerator.backward)


def with_fit():
    model, optimizer = model_and_optimizer()
    fit(model, build_data()[0], optimizer, epochs=1, global_batch_size=BATCH)


def with_template(name):
    spec = importlib.util.spec_from_file_location(name, TEMPLATES / f"{name}.py")
    template = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(template)
    template.build_model, template.build_data = build_model, build_data
    with tempfile.TemporaryDirectory() as out:
        template.main(["--epochs=1", f"--batch-size={BATCH}", f"--lr={LR}", f"--out={out}"])


CONTENDERS = {  # Each with the package that it needs.
    "plain loop": (plain_loop, "torch"),
    "Accelerate": (with_accelerate, "accelerate"),
    "`fit`": (with_fit, "torch"),
    "`train_single.py`": (partial(with_template, "train_single"), "torch"),
    "`train_ddp.py`": (partial(with_template, "train_ddp"), "torch"),
    "`train_resumable.py`": (partial(with_template, "train_resumable"), "torch"),
    "`train_streaming.py`, from tar files": (
        partial(with_template, "train_streaming"),
        "webdataset",
    ),
}


def samples_per_second(contender):
    step_times = []

    def record_step(optimizer, *_):
        if len(step_times) + 1 in (WARM_UP, STEPS):
            assert optimizer.param_groups[0]["params"][0].is_cuda
            torch.cuda.synchronize()
        step_times.append(time.perf_counter())

    register_optimizer_step_post_hook(record_step)
    contender()
    assert len(step_times) == STEPS
    return BATCH * (STEPS - WARM_UP) / (step_times[STEPS - 1] - step_times[WARM_UP - 1])


def main(rounds):
    present = [name for name, (_, needs) in CONTENDERS.items() if importlib.util.find_spec(needs)]
    speeds = {name: [] for name in present}
    for _ in range(rounds):
        for name in present:
            options = {"nprocs": 1, "quiet": True, "timeout": 300}
            speeds[name] += launch(samples_per_second, CONTENDERS[name][0], **options)

    if IS_SIMULATED:
        print("CUDA is simulated, so these figures say nothing about a GPU.\n")
    print(f"| ResNet-50, {IMAGE_SIZE} pixels, batch {BATCH} | Samples/s | Of the plain loop |")
    print("|---|---|---|")
    for name, (_, needs) in CONTENDERS.items():
        if name not in speeds:
            print(f"| {name} | not run: needs {needs} | |")
            continue
        median, slowest, fastest = (f(speeds[name]) for f in (statistics.median, min, max))
        ratio = median / statistics.median(speeds["plain loop"])
        print(f"| {name} | {median:,.0f} ({slowest:,.0f} to {fastest:,.0f}) | {ratio:.2f}× |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2)
