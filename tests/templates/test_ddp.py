"""The templates train one model on any number of ranks, and report that model's accuracy."""

import re
import runpy
from pathlib import Path

import pytest
import torch

from ddp_tutorial import launch
from support import load, torchrun
from support.templates import (
    AWKWARD_DATA,
    AWKWARD_MODEL,
    assert_same_model,
    edited,
    first_samples,
    on_warm_ranks,
    ranks_for,
    slow,
)

DISTRIBUTED = ["train_ddp.py", slow("train_resumable.py"), slow("train_streaming.py")]
ALL = [slow("train_single.py"), *DISTRIBUTED]


@pytest.mark.parametrize(
    "name, seed, samples",
    [
        ("train_ddp.py", 1, 1023),
        slow("train_ddp.py", 2, 1025),
        slow("train_resumable.py", 1, 1023),
    ],
)
def test_the_result_depends_only_on_the_global_batch_size(name, seed, samples, capsys):
    script = edited(name, data=first_samples(samples, 100))
    for ranks in (1, 2, 4):
        flags = "--epochs", 1, "--batch-size", 64 // ranks, "--seed", seed, "--out", ranks
        on_warm_ranks(script, *flags, ranks=ranks)
        assert_same_model(ranks, 1, atol=1e-4)
    reports = re.findall(r"Steps: (\d+) \| Loss: (\S+)", capsys.readouterr().out)
    assert [int(steps) for steps, _ in reports] == [samples // 64] * 3
    losses = [float(loss) for _, loss in reports]
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-3)


@pytest.mark.parametrize(
    "name, test_samples",
    [
        slow("train_single.py", 1000),
        ("train_ddp.py", 1000),
        ("train_ddp.py", 2),  # One of the three ranks has nothing to evaluate.
        slow("train_resumable.py", 1000),
        slow("train_streaming.py", 1000),
    ],
)
def test_the_reported_accuracy_is_that_of_the_saved_model(name, test_samples, capsys):
    # 1,025 samples leave a last batch of one sample, which BatchNorm cannot train on.
    script = edited(name, AWKWARD_MODEL, first_samples(1025, test_samples))
    on_warm_ranks(script, "--epochs", 2, "--out", "out", ranks=ranks_for(name, 3))
    template = runpy.run_path(script)
    torch.manual_seed(0)
    untrained = template["build_model"]()
    model = template["build_model"]().eval()
    model.load_state_dict(load("out/model.pt"))
    images, labels = torch.utils.data.default_collate(list(template["build_data"]()[1]))
    correct = (model(images).argmax(dim=1) == labels).sum().item()
    assert f"({correct}/{test_samples})" in capsys.readouterr().out
    assert not torch.equal(model[3].weight, untrained[3].weight)
    # The streaming template shuffles its samples first, so its initial weights are different.
    if name != "train_streaming.py":
        assert torch.equal(model[0].weight, untrained[0].weight), "The frozen layer has changed."


@pytest.mark.parametrize("name", DISTRIBUTED)
def test_replicas_stay_in_sync_with_different_dropout_masks_and_only_rank_0_saves(name):
    recording = """
import io
models, dropout_masks, files_written = [], [], []
plain_save, plain_model = torch.save, build_model

def recording_save(contents, file, **options):
    if not isinstance(file, io.BytesIO):  # Object collectives serialize tensors into a BytesIO.
        files_written.append(file)
    plain_save(contents, file, **options)

def build_model():
    model = plain_model()
    model[-2].register_forward_hook(lambda _, __, output: dropout_masks.append(output == 0))
    models.append(model)
    return model

torch.save = recording_save
"""
    script = edited(name, AWKWARD_MODEL + recording, AWKWARD_DATA)

    def train():
        template = runpy.run_path(script)
        template["main"](["--epochs", "1"])
        weights = template["models"][0].state_dict()
        return weights, template["dropout_masks"][0], len(template["files_written"])

    (weights_0, mask_0, writes_0), (weights_1, mask_1, writes_1) = launch(train)
    torch.testing.assert_close(weights_0, weights_1, atol=0, rtol=0)
    assert not torch.equal(mask_0, mask_1)
    assert writes_0 > 0 and writes_1 == 0


@pytest.mark.parametrize("name", ALL)
def test_the_saved_model_keeps_frozen_statistics_tied_weights_and_layer_versions(name):
    model = """
def build_model():
    frozen = nn.BatchNorm2d(1).requires_grad_(False).eval()
    first, second = nn.Linear(10, 10), nn.Linear(10, 10)
    second.weight = first.weight
    return nn.Sequential(frozen, nn.Flatten(), nn.Linear(28 * 28, 10), first, second)
"""
    script = edited(name, model, first_samples(1024, 10))
    on_warm_ranks(script, "--epochs", 2, "--out", "out", ranks=ranks_for(name))
    weights = load("out/model.pt")
    assert weights["0.num_batches_tracked"] == 0, "The layer should have stayed in eval mode."
    assert weights["3.weight"].data_ptr() == weights["4.weight"].data_ptr()
    assert weights._metadata["0"] == {"version": 2}  # torchvision's MNASNet needs these to load.


@pytest.mark.slow
def test_a_failing_rank_ends_the_job_and_torchrun_reports_its_error():
    script = edited("train_ddp.py", after_step="if (step, rank) == (9, 1): raise OSError('mine')")
    output = torchrun(2, script, fails=True, timeout=120)
    report = output.partition("ChildFailedError")[2]
    assert re.search(r"rank +: 1 .*\n +exitcode", report) and "OSError: mine" in report
    assert not list(Path().rglob("model.pt"))
