"""train_lm.py resumes its own run exactly, and refuses any other."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from ddp_tutorial import RankError, launch
from support import load
from support.templates import (
    GPT_WITH_DROPOUT,
    LM,
    TEMPLATES,
    assert_same_model,
    call_main,
    call_main_alone,
    edited,
    error_on_warm_ranks,
    files_in,
    generated,
    logged,
    on_warm_ranks,
    slow,
    tiny_lm_flags,
)

SCRIPT = TEMPLATES / LM
SNAPSHOT = Path("out/snapshot.pt")


@pytest.fixture
def flags():
    return tiny_lm_flags()


@pytest.fixture(scope="module")
def finished_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        on_warm_ranks(SCRIPT, *tiny_lm_flags(), ranks=1)
    return folder / "out"


@pytest.fixture
def finished_run(finished_folder):
    """Put a run that has finished on one rank in `out`."""
    shutil.copytree(finished_folder, "out")


@pytest.mark.parametrize(
    "ranks, precision, signal",
    [slow(1, "fp32", "SIGINT"), (2, "fp16", "SIGTERM"), slow(3, "fp32", "SIGUSR1")],
)
def test_a_run_that_is_stopped_and_then_killed_equals_an_uninterrupted_one(
    flags, ranks, precision, signal, capsys
):
    flags = (*flags, "--precision", precision, "--steps", 12, "--accumulate", 2)
    flags = (*flags, "--log-every", 1, "--eval-every", 2, "--save-every", 5)

    def with_signal(name, after):
        send = f"if (step, rank) == ({after}, {ranks - 1}): os.kill(os.getpid(), signal.{name})"
        return edited(LM, GPT_WITH_DROPOUT, after_step=send)

    on_warm_ranks(edited(LM, GPT_WITH_DROPOUT), *flags, "--out", "reference", ranks=ranks)
    assert "Stopped by a signal" in error_on_warm_ranks(with_signal(signal, 3), *flags, ranks=ranks)
    assert load(SNAPSHOT)["step"] == 3 and not Path("out/model.pt").exists()
    capsys.readouterr()
    assert "SIGKILL" in error_on_warm_ranks(with_signal("SIGKILL", 5), *flags, ranks=ranks)
    assert load(SNAPSHOT)["step"] == 5 and logged("out", "loss")[-1][0] == 7
    with Path("out/metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "lo')
    on_warm_ranks(edited(LM, GPT_WITH_DROPOUT), *flags, ranks=ranks)

    output = capsys.readouterr().out
    assert "at step 3" in output and "at step 5" in output and "Tokenizing" not in output
    assert_same_model("out", "reference")
    for key in ("scaler", "best_loss"):
        assert load(SNAPSHOT)[key] == load("reference/snapshot.pt")[key]
    assert bool(load(SNAPSHOT)["scaler"]) == (precision == "fp16")
    assert [step for step, _ in logged("out", "loss")] == list(range(1, 13))
    for key in ("loss", "lr", "test_loss"):
        assert logged("out", key) == logged("reference", key)


def test_a_finished_run_says_so_and_changes_nothing(flags, finished_run, capsys):
    before = files_in("out")
    on_warm_ranks(SCRIPT, *flags, "--batch-size", 1)  # Two ranks make the same global batch.
    output = capsys.readouterr().out
    assert "already finished" in output and "Test loss" not in output
    assert files_in("out") == before


def test_the_last_snapshot_alone_is_enough_to_finish(flags, finished_folder):
    Path("out").mkdir()
    shutil.copy(finished_folder / "snapshot.pt", "out")
    on_warm_ranks(SCRIPT, *flags, ranks=1)
    assert_same_model("out", finished_folder)
    assert logged("out", "test_loss") == logged(finished_folder, "test_loss")
    assert files_in("out")["config.json"] == files_in(finished_folder)["config.json"]


def test_a_run_without_a_snapshot_keeps_the_results_of_an_earlier_run(flags, finished_run):
    SNAPSHOT.unlink()
    before = files_in("out")
    on_warm_ranks(SCRIPT, *flags, "--heads", 2, ranks=1)
    after = files_in("out")
    for name in ("model.pt", "best.pt", "config.json", "metrics.jsonl"):
        assert after[name.replace(".", ".1.")] == before[name] != after[name]


def refusals(*commands):
    """Run each command as a job of one rank, all in one process, and return their messages."""

    def run_all():
        messages = []
        for command in commands:
            with pytest.raises(SystemExit) as stop:
                call_main_alone(*command)
            torch.distributed.destroy_process_group()
            messages.append(str(stop.value))
        return messages

    return launch(run_all, nprocs=1)[0]


def test_a_snapshot_of_another_run_is_refused_and_left_unchanged(flags, finished_run):
    before = files_in("out")
    Path("other.py").write_text(SCRIPT.read_text().replace("(0.9, 0.95)", "(0.9, 0.99)"))
    commands = {
        "global batch size": (SCRIPT, *flags, "--accumulate", 2),
        "betas": ("other.py", *flags),
    }
    changes = {"context": 16, "width": 32, "layers": 2, "heads": 2, "steps": 9, "lr": 0.1}
    for name, value in (changes | {"warmup": 3, "seed": 1, "precision": "bf16"}).items():
        commands[f"--{name}"] = (SCRIPT, *flags, f"--{name}", value)
    for setting, message in zip(commands, refusals(*commands.values())):
        assert f"a run whose {setting} is" in message and "change --out" in message
    assert files_in("out") == before


def write_other_text():
    Path("other.txt").write_bytes(Path("mon livre.txt").read_bytes().replace(b"sum", b"mus", 1))


def test_another_text_is_refused_with_or_without_the_runs_tokens(flags, finished_run):
    write_other_text()
    command = (SCRIPT, *flags, "--text", "other.txt")
    before = files_in("out")
    assert "a run with another text" in refusals(command)[0]
    assert files_in("out") == before
    os.remove("out/tokens.json")
    assert "a run whose text's checksum is" in refusals(command)[0]
    assert SNAPSHOT.read_bytes() == before["snapshot.pt"]


def test_a_damaged_snapshot_or_model_is_refused(flags, finished_run):
    weights = load("out/model.pt")["lm_head.weight"].numpy().tobytes()
    for path in (SNAPSHOT, Path("out/model.pt")):
        path.write_bytes(path.read_bytes().replace(weights, bytes(len(weights))))
    before = files_in("out")
    assert "out/snapshot.pt is damaged" in error_on_warm_ranks(SCRIPT, *flags, ranks=1)
    with pytest.raises(SystemExit, match="out/model.pt is damaged"):
        generated("a")
    assert files_in("out") == before


@pytest.mark.parametrize("step, message", [(5, "The loss is nan"), slow(6, "NaN or inf")])
def test_nan_ends_the_job_and_keeps_the_last_good_snapshot(flags, step, message):
    corrupt = f"if step == {step}: optimizer.param_groups[0]['params'][0].data.fill_(math.nan)"
    assert message in error_on_warm_ranks(edited(LM, after_step=corrupt), *flags, "--save-every", 2)
    assert load(SNAPSHOT)["step"] == 4 and not Path("out/model.pt").exists()


def test_fp16_gradients_that_are_always_nan_end_the_job(flags):
    nan_gradients = """
plain_model = build_model
def build_model(args):
    model = plain_model(args)
    model.lm_head.bias.register_hook(lambda gradient: gradient * math.nan)
    return model
"""
    flags = (*flags, "--precision", "fp16", "--steps", 30, "--context", 4)
    error = error_on_warm_ranks(edited(LM, nan_gradients), *flags, ranks=1)
    assert "gradients are always NaN" in error and not SNAPSHOT.exists()


def test_a_second_job_in_the_same_folder_is_refused(flags, finished_run):
    fast_clock = "\nimport types\ntime = types.SimpleNamespace(**vars(time))\n"
    fast_clock += "time.monotonic = itertools.count(step=5).__next__\n"
    before = files_in("out")
    with FileLock("out/.lock"):
        error = error_on_warm_ranks(edited(LM, fast_clock), *flags)
    assert "Another job is writing to out" in error and files_in("out") == before


@pytest.mark.parametrize(
    "change, setting",
    [("--text other.txt", "text's checksum"), slow("--eval-every 3", "eval_every")],
)
def test_ranks_with_different_texts_or_flags_are_refused(flags, change, setting):
    write_other_text()

    def train():
        on_other_node = ["--out", "other", *change.split()] if os.environ["RANK"] == "1" else []
        call_main(SCRIPT, *flags, *on_other_node)

    with pytest.raises(RankError, match=f"The ranks disagree on {setting}"):
        launch(train)
    assert not SNAPSHOT.exists()
