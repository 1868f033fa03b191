"""Scripts 01, 04 and 05."""

import gzip
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from ddp_tutorial import RankError, UsageError, launch, make_model
from ddp_tutorial.launching.shell import run
from support import FASHION_MNIST, SCRIPTS, accuracy, load, require, script_main, torchrun, words


def test_01_learns_and_saves_every_n_epochs(capsys):
    script_main("01_single_gpu.py")(15, 3)
    output = capsys.readouterr().out
    assert re.match(r"\[rank 0\] Host: .+ \| Rank: 0 \| Local rank: 0 \| World size: 1 ", output)
    assert "[rank 0] Epoch 14 | Batchsize: 32 | Steps: 64 | Loss: " in output
    (path,) = Path("runs").glob("01_single_gpu-*/*")
    assert output.count(f"Saved {path}") == 5
    assert output.splitlines()[-1].startswith("Test accuracy") and accuracy(output) >= 0.75


@pytest.mark.slow
def test_04_learns_under_torchrun_and_only_rank_0_saves():
    output = torchrun(2, SCRIPTS / "04_multi_gpu.py", "--out", "mes résultats")
    for rank in (0, 1):
        assert f"[rank {rank}] Epoch 0 | Batchsize: 32 | Steps: 32" in output
    assert accuracy(output) >= 0.75 and "[rank 1] Saved" not in output
    assert os.listdir("mes résultats") == ["checkpoint.pt"]
    make_model().load_state_dict(load("mes résultats/checkpoint.pt"))


@pytest.mark.slow
def test_05_learns_on_four_ranks_and_creates_one_run_folder(capsys):
    launch(script_main("05_multi_node.py"), nprocs=4)
    assert accuracy(capsys.readouterr().out) >= 0.75
    assert len(list(Path("runs").iterdir())) == 1


def test_04_depends_only_on_the_global_batch_size():
    for ranks in (1, 2, 4):
        flags = ["--batch-size", 64 // ranks, "--seed", 1, "--out", ranks]
        launch(script_main("04_multi_gpu.py"), 1, *flags, nprocs=ranks)
        weights = load(f"{ranks}/checkpoint.pt")
        torch.testing.assert_close(weights, load("1/checkpoint.pt"), atol=1e-4, rtol=0)


def copy_start_of_fashion_mnist(folder, train_count, test_count):
    """Write IDX files that hold only the first images of each split."""
    Path(folder).mkdir()
    for source in FASHION_MNIST.glob("*-ubyte.gz"):
        count = train_count if source.name.startswith("train") else test_count
        header_size, sample_size = (16, 28 * 28) if "images" in source.name else (8, 1)
        with gzip.open(source) as file:
            contents = bytearray(file.read(header_size + count * sample_size))
        contents[4:8] = count.to_bytes(4, "big")
        Path(folder, source.stem).write_bytes(contents)


@pytest.mark.slow
def test_the_cnn_learns_fashion_mnist(capsys):
    require(FASHION_MNIST.is_dir(), "Debian's dataset-fashion-mnist")
    copy_start_of_fashion_mnist("data", train_count=20_000, test_count=2_000)
    launch(script_main("04_multi_gpu.py"), 1, "--model", "cnn", "--data", "data")
    assert accuracy(capsys.readouterr().out) >= 0.8


@pytest.mark.parametrize("script", ["01_single_gpu.py", "04_multi_gpu.py", "05_multi_node.py"])
@pytest.mark.parametrize(
    "args, message",
    [
        (["--batch_size", "0"], "at least 1"),
        (["3", "0"], "at least 1"),
        (["--lr", "nan"], "above 0"),
        (["--model", "gpt"], "invalid choice"),
    ],
)
def test_a_bad_flag_is_rejected_before_training(script, args, message, capsys):
    with pytest.raises(UsageError, match=message):
        script_main(script)(*args)
    assert "Epoch" not in capsys.readouterr().out and not Path("runs").exists()


@pytest.mark.parametrize(
    "script, ranks",
    [
        pytest.param("01_single_gpu.py", 1, marks=pytest.mark.slow),
        ("04_multi_gpu.py", 2),
        pytest.param("05_multi_node.py", 2, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    "args, message",
    [
        (["--data", "nowhere"], "Cannot read the folder nowhere"),
        (["--device", "cuda"], "sees no GPU"),
        (["--out", "file/folder"], "Cannot write in file/folder"),
    ],
)
def test_bad_data_device_or_output_is_rejected_before_training(
    script, ranks, args, message, capsys, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    Path("file").touch()
    with pytest.raises(RankError) as caught:
        launch(script_main(script), *args, nprocs=ranks)
    assert re.search(f"UsageError: .*{message}", caught.value.summary)
    assert "Epoch" not in capsys.readouterr().out and not Path("runs").exists()


def test_01_rejects_two_ranks_with_a_one_line_error(capsys, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(sys, "argv", ["01_single_gpu.py"])
    with pytest.raises(SystemExit) as stopped:
        runpy.run_path(str(SCRIPTS / "01_single_gpu.py"), run_name="__main__")
    output, errors = capsys.readouterr()
    assert stopped.value.code == 2 and not output
    assert re.fullmatch("error: This script trains in one process.*\n", errors)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_gloo_thread_is_still_running_at_exit():
    """A thread that outlives the process group can abort the process as Python shuts down."""
    Path("list_threads.py").write_text("""
import atexit, glob, runpy, sys

@atexit.register
def print_thread_names():
    print([open(path).read() for path in glob.glob("/proc/self/task/*/comm")])

runpy.run_path(sys.argv[1])["main"](["1", "--device", "cpu"])
""")
    output = run(words("python", "list_threads.py", SCRIPTS / "04_multi_gpu.py"))
    threads = output.splitlines()[-1]
    assert "python" in threads and "gloo" not in threads
