"""train_single.py and train_ddp.py, and what the later templates keep of them."""

import gzip
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from ddp_tutorial import RankError, launch, process_group
from ddp_tutorial.launching.shell import run
from support import FASHION_MNIST, accuracy, load, require, torchrun, words
from support.templates import (
    AWKWARD_DATA,
    AWKWARD_MODEL,
    TEMPLATES,
    assert_same_model,
    edited,
    on_warm_ranks,
    two_nodes,
)

DISTRIBUTED = ["train_ddp.py", "train_resumable.py", "train_streaming.py"]
ALL = ["train_single.py", *DISTRIBUTED]


def first_samples(train, test):
    return f"""
whole_data = build_data
def build_data():
    sets = zip(whole_data(), ({train}, {test}))
    return [torch.utils.data.Subset(dataset, range(count)) for dataset, count in sets]
"""


@pytest.mark.parametrize("name", ALL)
def test_under_plain_python(name):
    output = run(words("python", TEMPLATES / name, "--epochs", 2))
    assert "Epoch 1 | Steps: 128 | Loss: " in output and accuracy(output) >= 0.75
    model = runpy.run_path(str(TEMPLATES / name))["build_model"]()
    model.load_state_dict(load(f"runs/{Path(name).stem}/model.pt"))


@pytest.mark.parametrize("seed, samples", [(0, 4096), (1, 1023), (2, 1025)])
@pytest.mark.parametrize("name", ["train_ddp.py", "train_resumable.py"])
def test_only_the_global_batch_matters(name, seed, samples, capsys):
    script = edited(name, data=first_samples(samples, 1000))
    for ranks in (1, 2, 4):
        options = "--epochs", 1, "--batch-size", 64 // ranks, "--seed", seed, "--out", ranks
        on_warm_ranks(script, *options, ranks=ranks)
        assert_same_model(ranks, 1, atol=1e-4)
    reports = re.findall(r"Steps: (\d+) \| Loss: (\S+)", capsys.readouterr().out)
    assert [int(steps) for steps, _ in reports] == [samples // 64] * 3
    assert [float(loss) for _, loss in reports] == pytest.approx([float(reports[0][1])] * 3, 1e-3)


@pytest.mark.parametrize("test_samples", [1000, 2])
@pytest.mark.parametrize("name", ALL)
def test_the_score_is_that_of_the_saved_model_in_one_process(name, test_samples, capsys):
    # 1,025 leaves one sample over, on one rank and on three. Two test samples leave a rank idle.
    script = edited(name, AWKWARD_MODEL, first_samples(1025, test_samples))
    on_warm_ranks(script, "--epochs", 2, "--out", "out", ranks=1 if "single" in name else 3)
    parts = runpy.run_path(script)
    torch.manual_seed(0)
    untrained, model = parts["build_model"](), parts["build_model"]().eval()
    model.load_state_dict(load("out/model.pt"))
    images, labels = torch.utils.data.default_collate(list(parts["build_data"]()[1]))
    right = (model(images).argmax(dim=1) == labels).sum().item()
    assert f"({right}/{test_samples})" in capsys.readouterr().out
    assert not torch.equal(model[3].weight, untrained[3].weight)
    if name != "train_streaming.py":  # It draws the order of its shards before the weights.
        assert torch.equal(model[0].weight, untrained[0].weight)


@pytest.mark.parametrize("name", DISTRIBUTED)
def test_ranks_share_weights_but_not_noise_and_one_writes(name):
    watch = """
import io
seen, writes, save = [], [], torch.save
def watched_save(contents, file, **options):
    if not isinstance(file, io.BytesIO):  # Tensors are sent to other ranks this way.
        writes.append(file)
    save(contents, file, **options)
torch.save = watched_save
plain_model = build_model
def build_model():
    seen.append(plain_model())
    seen[0][-2].register_forward_hook(lambda _, __, output: seen.append(output == 0))
    return seen[0]
"""
    script = edited(name, AWKWARD_MODEL + watch, AWKWARD_DATA)

    def watched():
        parts = runpy.run_path(script)
        parts["main"](["--epochs", "1"])
        model, first_mask, *_ = parts["seen"]
        return model.state_dict(), first_mask, len(parts["writes"])

    (weights_0, mask_0, writes_0), (weights_1, mask_1, writes_1) = launch(watched)
    torch.testing.assert_close(weights_0, weights_1, atol=0, rtol=0)
    assert not torch.equal(mask_0, mask_1)
    assert writes_0 > 0 and writes_1 == 0


@pytest.mark.parametrize("name", ALL)
def test_a_layer_left_in_eval_mode_keeps_its_statistics(name):
    model = """
def build_model():
    frozen = nn.BatchNorm2d(1).requires_grad_(False).eval()
    return nn.Sequential(frozen, nn.Flatten(), nn.Linear(28 * 28, 10))
"""
    script = edited(name, model, first_samples(1024, 10))
    on_warm_ranks(script, "--epochs", 2, "--out", "out", ranks=1 if "single" in name else 2)
    assert load("out/model.pt")["0.num_batches_tracked"] == 0


@pytest.mark.slow
def test_fashion_mnist_swapped_in_as_the_comment_says_on_two_nodes():
    require(FASHION_MNIST.is_dir(), "Debian's dataset-fashion-mnist")
    source = (TEMPLATES / "train_ddp.py").read_text()
    raw = Path(re.search(r"unzip its four files into (\S+),", source)[1])
    raw.mkdir(parents=True)
    for packed in FASHION_MNIST.glob("*.gz"):
        (raw / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
    swapped, count = re.subn(r"# (from torchvision|options =|return datasets)", r"\1", source)
    Path("train.py").write_text(swapped)
    output = run(*two_nodes("train.py", "--epochs", 1, ranks_each=2))
    assert count == 3 and "Rank 3 of 4" in output
    assert accuracy(output) >= 0.8 and "/10000)" in output


def test_a_failing_rank_ends_the_job_with_its_own_error():
    script = edited("train_ddp.py", after_step="if (step, rank) == (9, 1): raise OSError('mine')")
    output = torchrun(2, script, fails=True, timeout=120)
    last_words = output.partition("ChildFailedError")[2]
    assert re.search(r"rank +: 1 .*\n +exitcode", last_words) and "OSError: mine" in last_words
    assert not list(Path().rglob("model.pt"))


@pytest.mark.slow
def test_ranks_reconnect_after_a_death_at_start_up_and_after_one_in_training():
    # The rank that comes late is the one whose old address its peer would read.
    trouble = """
import signal, time
attempt, rank = (int(os.environ[name]) for name in ("TORCHELASTIC_RESTART_COUNT", "RANK"))
time.sleep(2 * (rank == (attempt + 1) % 2))
if (attempt, rank) == (0, 1):
    os._exit(9)
# As the resumable templates do. Or torchrun may stop the survivor half way through @record's
# file, and then crash on reading it: see JSONDecodeError in docs/troubleshooting.md.
if attempt:
    signal.signal(signal.SIGTERM, lambda *_: None)
"""
    kill = "if (attempt, step, rank) in [(1, 5, 0), (2, 5, 0)]: os.kill(os.getpid(), 9)"
    script = edited("train_ddp.py", trouble, after_step=kill)
    output = torchrun(2, "--max-restarts=3", script, "--epochs", 2, timeout=200)
    assert output.count("Rank 0 of 2") == 3 and accuracy(output) >= 0.75


def test_all_ranks_take_the_cpu_if_one_has_no_gpu(capsys):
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
def test_bad_input_is_refused_before_training(name, args, message, capsys):
    Path("file").touch()
    with pytest.raises(RankError, match=message):
        on_warm_ranks(TEMPLATES / name, *args, ranks=1 if "single" in name else 2)
    assert "Epoch" not in capsys.readouterr().out and not list(Path().rglob("*.pt"))


def test_the_single_template_refuses_two_ranks():
    with pytest.raises(RankError, match="Use train_ddp.py"):
        on_warm_ranks(TEMPLATES / "train_single.py")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", DISTRIBUTED)
def test_no_gloo_thread_is_left_to_abort_the_exit(name):
    code = (
        "import glob, runpy, sys; runpy.run_path(sys.argv[1])['main'](['--epochs', '1']);"
        "print([open(name).read() for name in glob.glob('/proc/self/task/*/comm')])"
    )
    threads = run(words("python", "-c", code, TEMPLATES / name)).splitlines()[-1]
    assert "python" in threads and "gloo" not in threads


def test_the_alarm_that_nccl_left_in_the_store_is_cleared():
    """On GPUs it would stop a restarted job: `tests/test_gpu_templates.py` shows that."""

    def alarm_survives(join):
        store, _, _ = next(torch.distributed.rendezvous("env://"))
        store.set("exception_dump", "0")
        with join():
            return store.check(["exception_dump"])

    join_group = runpy.run_path(str(TEMPLATES / "train_ddp.py"))["join_group"]
    for join in (join_group, process_group):
        assert launch(alarm_survives, join, nprocs=1) == [False]


@pytest.mark.parametrize("name", ALL)
def test_the_saved_model_keeps_its_tied_weights_and_its_layers_versions(name):
    model = """
def build_model():
    first, second = nn.Linear(10, 10), nn.Linear(10, 10)
    second.weight = first.weight
    return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 10), nn.BatchNorm1d(10), first, second)
"""
    script = edited(name, model, first_samples(1024, 10))
    on_warm_ranks(script, "--epochs", 1, "--out", "out", ranks=1 if "single" in name else 2)
    weights = load("out/model.pt")
    assert weights["3.weight"].data_ptr() == weights["4.weight"].data_ptr()
    assert weights._metadata["2"] == {"version": 2}  # torchvision's MNASNet loads only with these.
