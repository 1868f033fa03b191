"""Scripts 06 and 07."""

import json
import re
import signal
from pathlib import Path

import psutil
import pytest
import torch

from ddp_tutorial import launch, load_images, write_shards
from ddp_tutorial.launching.shell import Job
from support import ONE_NODE, SCRIPTS, accuracy, eventually, is_alive, load, script_main, torchrun
from support.training import without_timings

SCRIPT = SCRIPTS / "06_fault_tolerance.py"
# Three epochs of 21 steps each.
FLAGS = ["3", "--global_batch_size", "100", "--save_every_steps", "7", "--device", "cpu"]
WRAPPER = """
import itertools, os, runpy, time
from torch.optim.optimizer import register_optimizer_step_post_hook

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
rank = int(os.environ["RANK"])
steps = itertools.count(1)
{at_start}


def after_step(*_):
    step = next(steps)
    {after_step}


register_optimizer_step_post_hook(after_step)
runpy.run_path({script!r}, run_name="__main__")
"""


def write_wrapper(after_step, at_start=""):
    """Write a script that runs script 06 with these extra statements, and return its path."""
    source = WRAPPER.format(at_start=at_start, after_step=after_step, script=str(SCRIPT))
    Path("wrapper.py").write_text(source)
    return "wrapper.py"


def read_log(folder):
    lines = Path(folder, "log.jsonl").read_text().splitlines()
    return without_timings([json.loads(line) for line in lines])


def assert_equals_uninterrupted_run(ranks):
    launch(script_main(SCRIPT.name), *FLAGS, "--out", "reference", nprocs=ranks)
    actual = load("out/snapshot.pt")["model"]
    expected = load("reference/snapshot.pt")["model"]
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    assert read_log("out") == read_log("reference")
    assert [record["step"] for record in read_log("out")] == list(range(1, 64))


@pytest.mark.slow
def test_each_kill_costs_one_restart_even_if_a_rank_restarts_late():
    # Rank 0 dies and rank 2 restarts late. Then rank 1 dies and rank 0 restarts late.
    script = write_wrapper(
        after_step="if step == 17 and attempt < 2 and rank == attempt: os.kill(os.getpid(), 9)",
        at_start="if attempt > 0 and rank == (attempt + 1) % 3: time.sleep(2)",
    )
    output = torchrun(3, "--max-restarts=2", script, *FLAGS, "--out", "out")
    assert re.findall(r"Resuming from .* after step (\d+)", output) == ["14", "28"]
    assert_equals_uninterrupted_run(ranks=3)


@pytest.mark.slow
def test_sigterm_to_torchrun_saves_a_snapshot_and_fails_the_job():
    script = write_wrapper(after_step="print('step'); time.sleep(0.1)")
    arguments = " ".join([script, *FLAGS, "--save_every_steps 999 --num_workers 2 --out out"])
    with Job() as job:
        agent = job.start(f"{ONE_NODE} --nproc-per-node=2 {arguments}")
        job.wait_for("step")
        descendants = [child.pid for child in psutil.Process(agent.pid).children(recursive=True)]
        agent.send_signal(signal.SIGTERM)
        job.finish(fails=True)
        eventually(lambda: not any(map(is_alive, descendants)), 10)
    assert len(descendants) >= 6 and job.output.count("Stopped by a signal") == 1
    assert 0 < load("out/snapshot.pt")["step"] < 21 and "Test accuracy" not in job.output
    launch(script_main(SCRIPT.name), *FLAGS, "--out", "out")
    assert_equals_uninterrupted_run(ranks=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["06_fault_tolerance", "07_webdataset"])
def test_the_defaults_learn_and_a_second_run_resumes(name, capsys):
    launch(script_main(f"{name}.py"), 6)
    assert "[rank 1] Epoch 0 | Batchsize: 32 | Steps: 32 | Loss" in capsys.readouterr().out
    launch(script_main(f"{name}.py"), 10)
    output = capsys.readouterr().out
    assert f"Resuming from runs/{name}/snapshot.pt after step 192" in output
    assert "Epoch 5" not in output and accuracy(output) >= 0.75


@pytest.mark.slow
def test_07_trains_a_resnet_and_tests_it_on_shards(capsys):
    write_shards(torch.utils.data.Subset(load_images(), range(4)), "shards", 2)
    flags = ["--shards", "shards", "--test_shards", "shards", "--model", "resnet18"]
    launch(script_main("07_webdataset.py"), 1, *flags, "--batch_size", 2, "--out", "out")
    assert re.search(r"Test accuracy: .*/4\)", capsys.readouterr().out)
    assert load("out/snapshot.pt")["model"]["fc.weight"].shape == (10, 512)
