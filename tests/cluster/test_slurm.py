"""Generated job files on a real Slurm. `run.sh` starts it."""

import re
from pathlib import Path

import torch

from ddp_tutorial import launch
from support import SCRIPTS, eventually, load, script_main
from support.jobs import assert_echoed, echo_job, execute_lesson, render, shell, slow_script_06

TWO_BY_TWO = ("--nodes", 2, "--procs-per-node", 2)


def submit(text):
    return shell("sbatch", "--parsable", input=text).strip()


def field(job, name):
    return re.search(rf"\b{name}=(\S+)", shell("scontrol", "show", "job", job))[1]


def log(job):
    return "".join(path.read_text() for path in Path().glob(f"*-{job}.log"))


def ends_as(state, job):
    eventually(lambda: field(job, "JobState") in ("COMPLETED", "FAILED", "TIMEOUT"), 240, 0.5)
    assert field(job, "JobState") == state, log(job)


def test_two_jobs_at_once_match_a_local_run():
    script = SCRIPTS / "05_multi_node.py"
    jobs = [submit(render("slurm", *TWO_BY_TWO, script, "--", 2, "--out", out)) for out in "ab"]
    eventually(lambda: all(field(job, "JobState") == "RUNNING" for job in jobs))
    launch(script_main(script.name), 2, "--out", "local", nprocs=4)
    for job, out in zip(jobs, "ab"):
        ends_as("COMPLETED", job)
        assert sorted(re.findall(r"Host: (\w+)", log(job))) == ["node1"] * 2 + ["node2"] * 2
        ours, local = load(f"{out}/checkpoint.pt"), load("local/checkpoint.pt")
        torch.testing.assert_close(ours, local, atol=1e-4, rtol=0)


def test_a_failing_rank_fails_the_job():
    Path("fail.py").write_text("import os, time\ntime.sleep(9999 / (3 - int(os.environ['RANK'])))")
    for requeue in ("no", "yes"):
        job = submit(render("slurm", *TWO_BY_TWO, "--requeue", requeue, "fail.py"))
        ends_as("FAILED", job)
        assert "ZeroDivisionError" in log(job) and field(job, "Restarts") == "0"


def test_awkward_text_and_resources_arrive_as_typed():
    resources = ("--gpus-per-node", 2, "--memory", "16Gi", "--time", "1:30:00", "--cpu", 3)
    job = submit(echo_job("slurm", "--nodes", 2, "--partition", "debug", *resources))
    ends_as("COMPLETED", job)
    assert_echoed(log(job), ranks=4)
    asked = [
        field(job, name) for name in ("MinMemoryNode", "TimeLimit", "CPUs/Task", "TresPerNode")
    ]
    assert asked == ["16G", "01:30:00", "3", "gres:gpu:2"]


def test_the_time_limit_saves_requeues_and_resumes():
    options = (20, 20, "--global_batch_size", 64)
    job = submit(
        render(
            "slurm", "--nodes", 2, "--time", 4, slow_script_06(), "--", *options, "--num_workers", 2
        )
    )
    out = Path("runs/06_fault_tolerance")
    eventually(lambda: (out / "log.jsonl").exists() and (out / "log.jsonl").read_text(), 120)
    shell("scontrol", "update", f"JobId={job}", "TimeLimit=2")  # Slurm's own warning is now due.
    eventually(lambda: field(job, "JobState") == "PENDING", 180, 0.5)
    stopped_at = load(out / "snapshot.pt")["step"]
    Path("hurry").touch()
    shell("scontrol", "update", f"JobId={job}", "StartTime=now")
    ends_as("COMPLETED", job)
    assert f"Stopped by a signal after step {stopped_at}" in log(job)
    assert f"snapshot.pt after step {stopped_at}" in log(job) and field(job, "Restarts") == "1"
    launch(script_main("standalone/06_fault_tolerance.py"), *options, "--out", "calm")
    ours, calm = load(out / "snapshot.pt"), load("calm/snapshot.pt")
    torch.testing.assert_close(ours["model"], calm["model"], atol=0, rtol=0)
    assert ours["log"] == calm["log"]


def test_lesson_08_opted_in(monkeypatch):
    bystander = submit("#!/bin/sh\nsleep 999")
    monkeypatch.setenv("DDP_TUTORIAL_SLURM", "1")
    output = execute_lesson("08_slurm.ipynb")
    assert "Not submitted" not in output and output.count("COMPLETED") >= 4
    assert re.search(r"node2 +0 +cpu +eth0 \(10.77.0.2\)", output)
    assert shell("squeue", "--noheader", "--states=R,PD", "--format=%i").split() == [bystander]
