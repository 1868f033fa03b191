"""A resumed run ends with exactly the weights of an uninterrupted one."""

import os
import re
import shutil
from pathlib import Path

import pytest

from ddp_tutorial import launch
from support import load
from support.resuming import (
    AUGMENTED_DATA,
    EPOCHS,
    assert_equals_uninterrupted_run,
    resume_positions,
    stop_after,
    train_to_end,
    write_script,
)
from support.templates import (
    RESUMABLE,
    STREAMING,
    TINY_DATA,
    assert_same_model,
    call_main,
    edited,
    error_on_warm_ranks,
    files_in,
    on_warm_ranks,
    slow,
)


@pytest.mark.parametrize(
    "name, ranks, workers",
    [
        (RESUMABLE, 2, 0),
        slow(RESUMABLE, 1, 2),
        slow(STREAMING, 1, 0),
        slow(STREAMING, 2, 2),
    ],
)
def test_a_run_stopped_three_times_equals_an_uninterrupted_one(name, ranks, workers, capsys):
    flags = ("--workers", workers)
    steps_per_epoch = 32 // ranks
    # Stop in the middle of an epoch, then at its last step, and then at the next one's first step.
    for steps in (5, steps_per_epoch - 5, 1):
        stop_after(steps, *flags, name=name, ranks=ranks)
    train_to_end(*flags, name=name, ranks=ranks)
    resumed_output = capsys.readouterr().out
    assert resume_positions(resumed_output) == [(0, 5), (0, steps_per_epoch), (1, 1)]

    train_to_end(*flags, out="reference", name=name, ranks=ranks)
    assert_same_model("out", "reference")
    metrics = re.compile(r"(?:Epoch \d \||Test accuracy).*")
    assert len(metrics.findall(resumed_output)) == 3
    assert metrics.findall(resumed_output) == metrics.findall(capsys.readouterr().out)


def test_augmentation_in_workers_resumes_exactly_even_with_another_number_of_workers():
    stop_after(21, "--workers", 2)
    train_to_end("--workers", 1)
    assert_equals_uninterrupted_run("--workers", 1)


@pytest.mark.slow
def test_three_ranks_resume_exactly():
    stop_after(14, ranks=3)
    train_to_end(ranks=3)
    assert_equals_uninterrupted_run(ranks=3)


def test_a_resumed_run_does_not_load_the_batches_that_it_skips(capsys):
    data = """
class Reporting(TensorDataset):
    def __getitem__(self, index):
        print("Loading", index)
        return super().__getitem__(index)

plain_data = build_data
def build_data():
    train_set, test_set = plain_data()
    return Reporting(*train_set.tensors), test_set
"""
    stop_after(5, ranks=1, data=TINY_DATA + data)
    before = re.findall(r"Loading (\d+)", capsys.readouterr().out)[-5 * 32 :]
    train_to_end("--epochs", 1, ranks=1, data=TINY_DATA + data)
    start_up, _, training = capsys.readouterr().out.partition("Resuming")
    after = re.findall(r"Loading (\d+)", training)
    assert sorted(map(int, before + after)) == list(range(256))
    assert start_up.count("Loading") <= 32, "Only the data's fingerprint needs samples."


def test_nodes_with_separate_disks_resume_from_the_newest_snapshot(capsys):
    stop_after(5)
    shutil.copytree("out", "other node")
    stop_after(15, out="other node")
    script = write_script()

    def main():
        call_main(script, *EPOCHS, "--out", "other node" if os.environ["RANK"] == "1" else "out")

    launch(main)
    assert resume_positions(capsys.readouterr().out) == [(1, 4)]
    assert_equals_uninterrupted_run()


def test_it_resumes_on_another_number_of_ranks_with_the_same_global_batch_size():
    script = edited(RESUMABLE, after_step="if step == 9: os.kill(os.getpid(), signal.SIGUSR1)")
    for ranks in (2, 4):
        flags = ("--batch-size", 64 // ranks, "--out", "out")
        assert "Stopped by a signal" in error_on_warm_ranks(script, *flags, ranks=ranks)
    for out in ("out", "reference"):
        on_warm_ranks(edited(RESUMABLE), "--epochs", 1, "--batch-size", 64, "--out", out, ranks=1)
    assert_same_model("out", "reference", atol=1e-4)


@pytest.mark.parametrize("name", [RESUMABLE, slow(STREAMING)])
def test_a_finished_run_continues_if_it_is_given_more_epochs(name):
    train_to_end("--epochs", 1, name=name)
    first_model = Path("out/model.pt").read_bytes()
    train_to_end(name=name)
    assert Path("out/model.1.pt").read_bytes() == first_model
    assert_equals_uninterrupted_run(name=name)


def test_a_kill_during_a_save_keeps_the_previous_snapshot():
    stop_after(5)
    kill_in_save = "if (step, rank) == (1, 0): os.fsync = lambda _: os.kill(os.getpid(), 9)"
    script = write_script(after_step=kill_in_save)
    assert "SIGKILL" in error_on_warm_ranks(script, *EPOCHS, "--out", "out")
    assert load("out/snapshot.pt")["progress"][:2] == (0, 5)
    train_to_end()
    assert set(files_in("out")) == {"best.pt", "metrics.jsonl", "model.pt", "snapshot.pt"}
    assert_equals_uninterrupted_run()


@pytest.mark.slow
def test_a_failure_in_evaluation_loses_no_training(capsys):
    script = write_script(data=AUGMENTED_DATA + "compute_metric = None\n")
    assert "not callable" in error_on_warm_ranks(script, *EPOCHS, "--out", "out")
    train_to_end()
    assert resume_positions(capsys.readouterr().out) == [(0, 16)]
    assert_equals_uninterrupted_run()


def test_a_schedule_that_is_computed_with_numpy_resumes_exactly():
    schedule = """
def build_optimizer(model, args):
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: np.cos(epoch / 2))
"""
    options = {"ranks": 1, "data": TINY_DATA + schedule}
    stop_after(11, "--epochs", 3, **options)
    train_to_end("--epochs", 3, **options)
    assert_equals_uninterrupted_run("--epochs", 3, **options)


@pytest.mark.slow
def test_a_split_made_with_pythons_random_is_the_same_on_all_ranks_and_after_a_restart():
    data = """
plain_data = build_data
def build_data():
    train_set, test_set = plain_data()
    return torch.utils.data.Subset(train_set, random.sample(range(4096), 1024)), test_set
"""
    stop_after(5, data=data)
    train_to_end(data=data)
    assert_equals_uninterrupted_run(data=data)
