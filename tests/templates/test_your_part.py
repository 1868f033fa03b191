"""A user can train another model on another task by editing only the section "Your part"."""

import gzip
import re
import runpy
from pathlib import Path

import pytest

from support import FASHION_MNIST, accuracy, load, require
from support.templates import (
    DDP,
    RESUMABLE,
    SINGLE,
    STREAMING,
    TEMPLATES,
    TINY_DATA,
    edited,
    error_on_warm_ranks,
    on_warm_ranks,
    ranks_for,
    slow,
)

ALL = [slow(SINGLE), slow(DDP), RESUMABLE, slow(STREAMING)]


def with_your_part(name, definitions="", uncomment=None):
    """Add definitions to the user's part, and uncomment the code that follows a pattern there."""
    users_part, title, rest = (TEMPLATES / name).read_text().partition("# ----- Flags")
    if uncomment:
        users_part, count = re.subn(f"# {uncomment}", "", users_part)
        assert count > 0
    Path(name).write_text(users_part + definitions + title + rest)
    return name


def saved_outputs_and_targets(script):
    """The outputs of out/model.pt on the whole test set, computed without the template's loop."""
    template = runpy.run_path(script)
    model = template["build_model"]().eval()
    model.load_state_dict(load("out/model.pt"))
    inputs, targets = template["build_data"]()[1].tensors
    return model(inputs).detach(), targets


REGRESSION = """
METRIC_NAME = "MAE"
HIGHER_IS_BETTER = False

def build_model():
    return nn.Linear(3, 1)

def build_data():
    inputs = torch.randn(293, 3, generator=torch.Generator().manual_seed(0))
    targets = inputs @ torch.tensor([2.0, -1.0, 0.5]) + 3
    return TensorDataset(inputs[:256], targets[:256]), TensorDataset(inputs[256:], targets[256:])
"""


@pytest.mark.parametrize("name", ALL)
def test_the_commented_lines_switch_to_regression(name, capsys):
    script = with_your_part(name, REGRESSION, uncomment="For regression.*?: ")
    on_warm_ranks(script, "--epochs", 4, "--batch-size", 8, "--out", "out", ranks=ranks_for(name))
    outputs, targets = saved_outputs_and_targets(script)
    error = (outputs[:, 0] - targets).abs().mean().item()
    reported = re.search(r"Test MAE: (\S+) \(\S+/37\)", capsys.readouterr().out)[1]
    assert float(reported) == pytest.approx(error, abs=1e-4)
    assert error < 0.5  # Predicting the mean gives 1.8.


def test_regression_with_the_classifiers_loss_is_refused():
    script = with_your_part(DDP, REGRESSION)
    assert "Edit compute_loss()" in error_on_warm_ranks(script, ranks=1)


@pytest.mark.parametrize("name", ALL)
def test_segmentation_counts_exactly_the_pixels_that_the_loss_counts(name, capsys):
    segmentation = """
IGNORE_INDEX = 255

def build_model():
    return nn.Conv2d(4, 4, 1)

def build_data():
    generator = torch.Generator().manual_seed(0)
    masks = torch.randint(4, (293, 5, 6), generator=generator)
    images = F.one_hot(masks).permute(0, 3, 1, 2) + torch.rand(293, 4, 5, 6, generator=generator)
    masks[torch.rand(masks.shape, generator=generator) < 0.4] = 255
    masks[-1] = 255
    return TensorDataset(images[:256], masks[:256]), TensorDataset(images[256:], masks[256:])
"""
    script = with_your_part(name, segmentation)
    flags = ("--epochs", 2, "--batch-size", 16, "--lr", 0.3, "--out", "out")
    on_warm_ranks(script, *flags, ranks=ranks_for(name))
    logits, masks = saved_outputs_and_targets(script)
    correct = (logits.argmax(dim=1) == masks).sum().item()
    labelled = (masks != 255).sum().item()
    assert f"({correct}/{labelled})" in capsys.readouterr().out
    assert correct / labelled > 0.9


def test_a_test_set_with_only_ignored_labels_gives_no_accuracy_and_no_best_model(capsys):
    unlabelled = """
plain_data = build_data
def build_data():
    train_set, test_set = plain_data()
    test_set.tensors[1].fill_(-100)
    return train_set, test_set
"""
    script = with_your_part(RESUMABLE, TINY_DATA + unlabelled)
    on_warm_ranks(script, "--epochs", 1, "--out", "out", ranks=1)
    output = capsys.readouterr().out
    assert "the model was not evaluated" in output and "accuracy" not in output
    assert Path("out/model.pt").exists() and not Path("out/best.pt").exists()


@pytest.mark.parametrize(
    "name, in_eval_mode",
    [
        slow(SINGLE, "model"),
        slow(DDP, "model"),
        (RESUMABLE, "model"),
        (RESUMABLE, "backbone, head"),
        slow(STREAMING, "model"),
    ],
)
def test_only_frozen_layers_stay_in_eval_mode_during_training(name, in_eval_mode, capsys):
    model = f"""
def report_modes(model, _inputs):
    backbone, _, head = model
    phase = "training" if torch.is_grad_enabled() else "testing"
    print(phase, [layer.training for layer in (backbone[1], backbone[2], head[1], head[2])])

def build_model():
    backbone = nn.Sequential(nn.Conv2d(1, 1, 7, stride=7), nn.BatchNorm2d(1), nn.Dropout())
    head = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 10))
    model = nn.Sequential(backbone.requires_grad_(False), nn.Flatten(), head)
    model.register_forward_pre_hook(report_modes)
    for module in [{in_eval_mode}]:
        module.eval()
    return model
"""
    on_warm_ranks(edited(name, model, TINY_DATA), "--epochs", 2, ranks=1)
    output = capsys.readouterr().out
    assert re.findall(r"training (\[.*\])", output) == ["[False, False, True, True]"] * 16
    assert set(re.findall(r"testing (\[.*\])", output)) == {"[False, False, False, False]"}


@pytest.mark.parametrize("name", [slow(SINGLE), DDP, slow(RESUMABLE), slow(STREAMING)])
def test_the_users_optimizer_is_used_and_its_scheduler_is_stepped_once_per_epoch(name, capsys):
    optimizer = """
def build_optimizer(model, args):
    optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)
"""
    report = "print(type(optimizer).__name__, optimizer.param_groups[0]['lr'])"
    script = edited(name, optimizer, TINY_DATA, report)
    on_warm_ranks(script, "--epochs", 3, "--batch-size", 128, "--lr", 0.04, ranks=1)
    rates = [float(rate) for rate in re.findall(r"Adam (\S+)", capsys.readouterr().out)]
    assert rates == [0.04, 0.04, 0.02, 0.02, 0.01, 0.01]


@pytest.mark.slow
def test_the_commented_lines_swap_in_fashion_mnist(capsys):
    require(FASHION_MNIST.is_dir(), "Debian's dataset-fashion-mnist")
    raw_folder = Path("data/FashionMNIST/raw")
    raw_folder.mkdir(parents=True)
    for archive in FASHION_MNIST.glob("*.gz"):
        (raw_folder / archive.stem).write_bytes(gzip.decompress(archive.read_bytes()))
    no_download = "import torchvision\ntorchvision.datasets.FashionMNIST.mirrors = []\n"
    code = r"(?=from torchvision|to_tensor =|\w+_set =|return train_set)"
    script = with_your_part(DDP, no_download, uncomment=code)
    on_warm_ranks(script, "--epochs", 1, "--batch-size", 64)
    output = capsys.readouterr().out
    assert accuracy(output) >= 0.8 and "/10000)" in output
