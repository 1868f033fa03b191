"""train_single.py and train_ddp.py, and the guarantees that the later templates inherit."""

import gzip
import os
import re
import runpy
from pathlib import Path

import pytest
import torch

from ddp_tutorial import RankError, launch, process_group
from support import FASHION_MNIST, accuracy, load, require, torchrun
from support.templates import (
    AWKWARD_DATA,
    AWKWARD_MODEL,
    TEMPLATES,
    assert_same_model,
    edited,
    on_warm_ranks,
    slow,
)

DISTRIBUTED = ["train_ddp.py", slow("train_resumable.py"), slow("train_streaming.py")]
ALL = [slow("train_single.py"), *DISTRIBUTED]


def first_samples(train_count, test_count):
    """Source code that shortens the template's datasets."""
    return f"""
full_data = build_data
def build_data():
    train_set, test_set = full_data()
    subset = torch.utils.data.Subset
    return subset(train_set, range({train_count})), subset(test_set, range({test_count}))
"""


def ranks_for(name, distributed_ranks=2):
    return 1 if name == "train_single.py" else distributed_ranks


def test_without_torchruns_variables_it_runs_as_one_rank(capsys):
    def main():
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR"):
            del os.environ[name]
        runpy.run_path(str(TEMPLATES / "train_ddp.py"))["main"](["--epochs", "1"])

    launch(main, nprocs=1)
    output = capsys.readouterr().out
    assert "Rank 0 of 1" in output and "Epoch 0 | Steps: 128 | Loss: " in output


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
def test_the_commented_lines_swap_in_fashion_mnist(capsys):
    require(FASHION_MNIST.is_dir(), "Debian's dataset-fashion-mnist")
    source = (TEMPLATES / "train_ddp.py").read_text()
    raw_folder = Path(re.search(r"unzip its four files into (\S+),", source)[1])
    raw_folder.mkdir(parents=True)
    for archive in FASHION_MNIST.glob("*.gz"):
        (raw_folder / archive.stem).write_bytes(gzip.decompress(archive.read_bytes()))
    swapped, count = re.subn(r"# (from torchvision|options =|return datasets)", r"\1", source)
    Path("train.py").write_text(swapped)
    on_warm_ranks("train.py", "--epochs", 1, "--batch-size", 64)
    output = capsys.readouterr().out
    assert count == 3
    assert accuracy(output) >= 0.8 and "/10000)" in output


@pytest.mark.slow
def test_a_failing_rank_ends_the_job_and_torchrun_reports_its_error():
    script = edited("train_ddp.py", after_step="if (step, rank) == (9, 1): raise OSError('mine')")
    output = torchrun(2, script, fails=True, timeout=120)
    report = output.partition("ChildFailedError")[2]
    assert re.search(r"rank +: 1 .*\n +exitcode", report) and "OSError: mine" in report
    assert not list(Path().rglob("model.pt"))


@pytest.mark.slow
def test_ranks_reconnect_after_a_crash_at_start_up_and_after_one_in_training():
    # One rank starts late, so that its peer could read its address from the previous attempt.
    at_start = """
import signal, time
attempt, rank = (int(os.environ[name]) for name in ("TORCHELASTIC_RESTART_COUNT", "RANK"))
time.sleep(2 * (rank == (attempt + 1) % 2))
if (attempt, rank) == (0, 1):
    os._exit(9)
# Handle SIGTERM, as the resumable templates do. Otherwise torchrun may stop the surviving rank
# while @record is writing its error file, and then crash when it reads that file: see
# JSONDecodeError in docs/troubleshooting.md.
if attempt:
    signal.signal(signal.SIGTERM, lambda *_: None)
"""
    kill = "if (attempt, step, rank) == (1, 5, 0): os.kill(os.getpid(), 9)"
    script = edited("train_ddp.py", at_start, after_step=kill)
    output = torchrun(2, "--max-restarts=2", script, "--epochs", 2, timeout=200)
    assert output.count("Rank 0 of 2") == 2 and accuracy(output) >= 0.75


def test_all_ranks_use_the_cpu_if_one_has_no_gpu(capsys):
    only_rank_0_has_gpus = """
if os.environ["RANK"] == "0":
    torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 2
"""
    script = edited("train_ddp.py", only_rank_0_has_gpus)
    devices = launch(lambda: runpy.run_path(script)["join_group"]().type, timeout=30)
    assert devices == ["cpu", "cpu"] and capsys.readouterr().out.count("cpu, gloo") == 2


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize(
    "args, message",
    [
        (["--batch-size", "5000"], "do not fill one step. Lower --batch-size"),
        (["--batch-size", "0"], "batch_size should be a positive integer"),
        (["--lr", "-1"], "Invalid learning rate"),
        (["--out", "file/folder"], "Not a directory: 'file/folder'"),
    ],
)
def test_bad_input_is_rejected_before_training(name, args, message, capsys):
    Path("file").touch()
    script = edited(name, data=first_samples(256, 10))
    with pytest.raises(RankError, match=message):
        on_warm_ranks(script, *args, ranks=ranks_for(name))
    assert "Epoch" not in capsys.readouterr().out and not list(Path().rglob("*.pt"))


def test_train_single_rejects_two_ranks():
    with pytest.raises(RankError, match="Use train_ddp.py"):
        on_warm_ranks(TEMPLATES / "train_single.py")


def test_nccls_abort_flag_from_an_earlier_attempt_is_deleted_from_the_store():
    """On GPUs that key would stop a restarted job, as `tests/test_gpu_templates.py` shows."""

    def flag_survives(join):
        store, _, _ = next(torch.distributed.rendezvous("env://"))
        store.set("exception_dump", "0")
        with join():
            return store.check(["exception_dump"])

    join_group = runpy.run_path(str(TEMPLATES / "train_ddp.py"))["join_group"]
    for join in (join_group, process_group):
        assert launch(flag_survives, join, nprocs=1) == [False]
