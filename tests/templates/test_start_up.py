"""What the templates check and arrange before their first step."""

import os
import re
import runpy
from pathlib import Path

import pytest
import torch

from ddp_tutorial import RankError, launch
from support.templates import (
    DDP,
    RESUMABLE,
    SINGLE,
    STREAMING,
    TEMPLATES,
    TINY_DATA,
    call_main,
    call_main_alone,
    edited,
    error_on_warm_ranks,
    first_samples,
    ranks_for,
    slow,
)

DISTRIBUTED = [DDP, slow(RESUMABLE), slow(STREAMING)]


def test_without_torchruns_variables_it_runs_as_one_rank(capsys):
    launch(call_main_alone, TEMPLATES / DDP, "--epochs", 1, nprocs=1)
    output = capsys.readouterr().out
    assert "Rank 0 of 1" in output and "Epoch 0 | Steps: 128 | Loss: " in output


@pytest.mark.parametrize("name", [DDP, RESUMABLE])
def test_a_world_size_without_a_rank_is_not_mistaken_for_a_job_of_one_rank(name):
    def main():
        del os.environ["RANK"]
        os.environ["WORLD_SIZE"] = "2"
        runpy.run_path(str(TEMPLATES / name))["main"](["--epochs", "1"])

    with pytest.raises(RankError, match="RANK expected, but not set"):
        launch(main, nprocs=1)


@pytest.mark.parametrize("name", [slow(SINGLE), *DISTRIBUTED])
@pytest.mark.parametrize(
    "args, message",
    [
        (["--batch-size", "5000"], "do not fill one step. Lower --batch-size"),
        (["--lr", "-1"], "Invalid learning rate"),
        (["--out", "file/folder"], "Not a directory: 'file/folder'"),
    ],
)
def test_bad_input_is_rejected_before_training(name, args, message, capsys):
    Path("file").touch()
    script = edited(name, data=TINY_DATA)
    assert message in error_on_warm_ranks(script, *args, ranks=ranks_for(name))
    assert "Epoch" not in capsys.readouterr().out and not list(Path().rglob("*.pt"))


@pytest.mark.parametrize("name", [SINGLE, DDP, RESUMABLE, STREAMING])
def test_counts_must_be_positive(name, capsys):
    parse_args = runpy.run_path(str(TEMPLATES / name))["parse_args"]
    for flag in ("--batch-size", "--epochs", "--log-every"):
        with pytest.raises(SystemExit):
            parse_args([flag, "0"])
        assert f"{flag}: 0 is not a positive integer" in capsys.readouterr().err


def test_train_single_rejects_two_ranks():
    assert "Use train_ddp.py" in error_on_warm_ranks(TEMPLATES / SINGLE)


@pytest.mark.parametrize("name", DISTRIBUTED)
def test_the_job_fails_if_only_one_node_has_gpus(name):
    only_rank_0_has_gpus = """
if os.environ["RANK"] == "0":
    torch.cuda.is_available = lambda: True
    torch.cuda.device_count = lambda: 2
    torch.cuda.set_device = lambda device: None
"""
    error = error_on_warm_ranks(edited(name, only_rank_0_has_gpus))
    assert "Rank 1 has no GPU, but other ranks do" in error


def test_a_lack_of_gpus_is_an_error_unless_the_cpu_is_requested_or_there_are_none(monkeypatch):
    choose_device = runpy.run_path(str(TEMPLATES / DDP))["choose_device"]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_device("auto").type == "cpu"
    with pytest.raises(SystemExit, match="sees no GPU on this node"):
        choose_device("cuda")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert choose_device("cpu").type == "cpu"
    with pytest.raises(SystemExit, match="4 ranks on this node but 3 GPUs. Use --nproc-per-node=3"):
        choose_device("auto")


@pytest.mark.parametrize(
    "name, flags, sizes, message",
    [
        (DDP, ["--lr", 0.1], (256, 20), "lr: rank 0 has 0.03, and rank 1 has 0.1"),
        (DDP, [], (255, 20), "training data: rank 0 has 256, and rank 1 has 255"),
        slow(DDP, [], (256, 19), "test data: rank 0 has 20, and rank 1 has 19"),
        slow(DDP, ["--precision", "bf16"], (256, 20), "rank 0 has fp32, and rank 1 has bf16"),
        slow(RESUMABLE, ["--save-every", 3], (256, 20), "rank 0 has 500, and rank 1 has 3"),
        slow(STREAMING, ["--epochs", 1], (256, 20), "epochs: rank 0 has 5, and rank 1 has 1"),
    ],
)
def test_nodes_with_different_flags_or_data_are_refused(name, flags, sizes, message):
    script = edited(name, data=first_samples(256, 20))
    other_script = edited(name, data=first_samples(*sizes), path="other.py")

    def main():
        if os.environ["RANK"] == "0":
            call_main(script)
        else:
            call_main(other_script, *flags)

    with pytest.raises(RankError) as caught:
        launch(main, timeout=60)
    assert "The ranks disagree" in caught.value.summary and message in caught.value.summary
    assert not list(Path().rglob("*.pt"))


@pytest.mark.parametrize("name", DISTRIBUTED)
def test_ranks_take_turns_to_download_the_data_and_the_pretrained_model(name):
    """Rank 0 goes first, then the first rank of the other node, and then all the others."""
    downloads = """
os.environ["LOCAL_RANK"] = str(int(os.environ["RANK"]) % 2)  # Two nodes with two ranks each.

def downloading(build):
    def download():
        with open("events", "a", buffering=1) as events:
            events.write(f"rank {os.environ['RANK']} starts\\n")
            time.sleep(0.05)
            events.write(f"rank {os.environ['RANK']} ends\\n")
        return build()

    return download

build_data, build_model = downloading(build_data), downloading(build_model)
"""
    launch(call_main, edited(name, data=TINY_DATA + downloads), "--epochs", 1, nprocs=4)
    ranks = re.findall(r"rank (\d)", Path("events").read_text())
    assert ranks[:8] == ["0"] * 4 + ["2"] * 4
    assert sorted(ranks[8:]) == ["1"] * 4 + ["3"] * 4
