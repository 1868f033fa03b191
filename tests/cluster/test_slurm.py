"""Generated job files on a real Slurm. `run.sh` starts it."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from ddp_tutorial import launch
from ddp_tutorial.course.exercises import mock_slurm
from support import ROOT, SCRIPTS, accuracy, eventually, load, script_main
from support.book import download_train_ddp
from support.jobs import (
    STATIC_JOB_FILE,
    TASK_JOB_FILE,
    assert_echoed,
    echo_job,
    execute_lesson,
    gpu_solution,
    render,
    shell,
    slow_script_06,
    write_files,
)
from support.templates import AWKWARD_DATA, AWKWARD_MODEL, assert_same_model, edited, on_warm_ranks
from support.training import without_timings

TWO_BY_TWO = ("--nodes", 2, "--procs-per-node", 2)
RESUMABLE = ("--epochs", 3, "--batch-size", 4, "--lr", 0.003, "--workers", 1, "--save-every", 25)
STEPS = 128  # In an epoch of AWKWARD_DATA on two ranks.


@pytest.fixture
def two_gpus(monkeypatch):
    """Slurm's GPUs here are only names, so let torch on the nodes see the CUDA stand-in's."""
    monkeypatch.setenv("STAND_IN_GPUS", "2")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/stand_in"), prepend=os.pathsep)


def submit(text):
    return shell("sbatch", "--parsable", input=text).strip()


def field(job, name):
    return re.search(rf"\b{name}=(\S+)", shell("scontrol", "show", "job", job))[1]


def log(job):
    return "".join(path.read_text() for path in Path().glob(f"*-{job}.*"))


def wait_for_state(state, job):
    eventually(lambda: field(job, "JobState") in ("COMPLETED", "FAILED", "TIMEOUT"), 240, 0.5)
    assert field(job, "JobState") == state, log(job)


def test_two_jobs_at_once_match_a_local_run():
    script = SCRIPTS / "05_multi_node.py"
    jobs = [submit(render("slurm", *TWO_BY_TWO, script, "--", 2, "--out", out)) for out in "ab"]
    eventually(lambda: all(field(job, "JobState") == "RUNNING" for job in jobs))
    launch(script_main(script.name), 2, "--out", "local", nprocs=4)
    for job, out in zip(jobs, "ab"):
        wait_for_state("COMPLETED", job)
        assert sorted(re.findall(r"Host: (\w+)", log(job))) == ["node1"] * 2 + ["node2"] * 2
        cluster, local = load(f"{out}/checkpoint.pt"), load("local/checkpoint.pt")
        torch.testing.assert_close(cluster, local, atol=1e-4, rtol=0)


def test_a_template_and_its_job_file_from_the_book_run_in_an_empty_folder(two_gpus, monkeypatch):
    folder = Path("downloads").absolute()
    folder.mkdir()
    download_train_ddp(folder)
    monkeypatch.chdir(folder)
    wait_for_state("COMPLETED", job := shell("sbatch", "--parsable", "train_ddp.sbatch").strip())
    locations = re.findall(r"Rank \d of 4 on (\w+)\W+cuda:(\d)", log(job))
    assert sorted(locations) == [(node, gpu) for node in ("node1", "node2") for gpu in "01"]
    assert accuracy(log(job)) > 0.5 and Path("runs/train_ddp/model.pt").exists()
    assert field(job, "CPUs/Task") == "8"


def test_a_failing_rank_fails_the_job():
    Path("fail.py").write_text("import os, time\ntime.sleep(9999 / (3 - int(os.environ['RANK'])))")
    for requeue in ("no", "yes"):
        job = submit(render("slurm", *TWO_BY_TWO, "--requeue", requeue, "fail.py"))
        wait_for_state("FAILED", job)
        assert "ZeroDivisionError" in log(job) and field(job, "Restarts") == "0"


def test_tricky_arguments_and_resources_arrive_unchanged(two_gpus):
    resources = ("--gpus-per-node", 2, "--memory", "16Gi", "--time", "1:30:00", "--cpu", 3)
    job = submit(echo_job("slurm", "--nodes", 2, "--partition", "debug", *resources))
    wait_for_state("COMPLETED", job)
    assert_echoed(log(job), ranks=4)
    requested = [
        field(job, name) for name in ("MinMemoryNode", "TimeLimit", "CPUs/Task", "TresPerNode")
    ]
    assert requested == ["16G", "01:30:00", "3", "gres:gpu:2"]


def test_a_job_whose_gpus_are_missing_fails_before_its_script_starts(two_gpus):
    Path("touch.py").write_text("open('started', 'w')")
    flags = ("--nodes", 2, "--gpus-per-node", 2, "--requeue", "yes", "--env", "STAND_IN_GPUS=1")
    wait_for_state("FAILED", job := submit(render("slurm", *flags, "touch.py")))
    assert re.search(r"node[12]: torch \S+ sees 1 of 2 GPUs", log(job)), log(job)
    assert not Path("started").exists() and field(job, "Restarts") == "0"


def test_sbatch_accepts_other_ways_to_ask_for_cores_memory_and_gpus(two_gpus):
    Path("cores.py").write_text("import os\nprint('cores', os.environ['SLURM_CPUS_ON_NODE'])")
    ours = ("--nodes", 2, "--gpus-per-node", 1, "--cpu", 2, "--memory", "1G", "cores.py")
    alternatives = "--mem-per-cpu=1G --mem-per-gpu=1G --gpus=2 --gpus=4 --gpus-per-task=2"
    for option in [*alternatives.split(), "--gres=gpu:a100:2"]:
        shell("sbatch", "--test-only", input=render("slurm", f"--sbatch={option}", *ours))
    theirs = ("--sbatch=--cpus-per-gpu=3", "--sbatch=--mem-per-cpu=1G", "--sbatch=--gres=gpu:2")
    wait_for_state("COMPLETED", job := submit(render("slurm", *theirs, *ours)))
    assert re.findall(r"cores (\d+)", log(job)) == ["6", "6"]


def test_the_time_limit_saves_requeues_and_resumes():
    options = (20, 20, "--global_batch_size", 64)
    job = submit(
        render(
            "slurm", "--nodes", 2, "--time", 4, slow_script_06(), "--", *options, "--num_workers", 2
        )
    )
    out = Path("runs/06_fault_tolerance")
    eventually(lambda: (out / "log.jsonl").exists() and (out / "log.jsonl").read_text(), 120)
    shell("scontrol", "update", f"JobId={job}", "TimeLimit=2")  # Slurm now sends its signal.
    eventually(lambda: field(job, "JobState") == "PENDING", 180, 0.5)
    stopped_at = load(out / "snapshot.pt")["step"]
    Path("hurry").touch()
    # Slurm holds a requeued job back for some seconds. Do not hurry it with StartTime=now: a node
    # rejects a job that returns within the second in which it was ended, and the job fails.
    shell("scontrol", "update", f"JobId={job}", "TimeLimit=4")  # Avoid a second signal.
    wait_for_state("COMPLETED", job)
    assert f"Stopped by a signal after step {stopped_at}" in log(job)
    assert f"snapshot.pt after step {stopped_at}" in log(job) and field(job, "Restarts") == "1"
    launch(script_main("06_fault_tolerance.py"), *options, "--out", "uninterrupted")
    cluster, uninterrupted = load(out / "snapshot.pt"), load("uninterrupted/snapshot.pt")
    torch.testing.assert_close(cluster["model"], uninterrupted["model"], atol=0, rtol=0)
    logs = [map(json.loads, snapshot["log"].splitlines()) for snapshot in (cluster, uninterrupted)]
    assert without_timings(logs[0]) == without_timings(logs[1])


def resumable_job(after_step, *flags):
    script = edited("train_resumable.py", AWKWARD_MODEL, AWKWARD_DATA, after_step)
    return render("slurm", "--nodes", 2, *flags, script, "--", *RESUMABLE, "--out", "broken")


def assert_matches_an_uninterrupted_run(job, epoch, step):
    assert f"snapshot.pt at epoch {epoch}, step {step}" in log(job)
    assert set(re.findall(r"Rank \d of 2 on (\w+)", log(job))) == {"node1", "node2"}
    script = edited("train_resumable.py", AWKWARD_MODEL, AWKWARD_DATA, path="unbroken.py")
    on_warm_ranks(script, *RESUMABLE, "--out", "unbroken")
    assert_same_model("broken", "unbroken")


def test_the_template_is_requeued_mid_epoch_and_ends_with_the_same_weights():
    # Slow down early in the second epoch, so that the time limit falls within that epoch.
    now = f"step > {STEPS + 2} and not os.path.exists('hurry')"
    job = submit(resumable_job(f"if {now}: Path('slow').touch(); time.sleep(1)", "--time", 4))
    eventually(Path("slow").exists, 120)
    shell("scontrol", "update", f"JobId={job}", "TimeLimit=2")  # Slurm now sends its signal.
    eventually(lambda: field(job, "JobState") == "PENDING", 180, 0.5)
    Path("hurry").touch()
    epoch, step, _ = load("broken/snapshot.pt")["progress"]
    assert epoch == 1 and 0 < step < STEPS and not Path("broken/model.pt").exists()
    assert "Stopped by a signal, and saved" in log(job)
    shell("scontrol", "update", f"JobId={job}", "TimeLimit=4")  # Avoid a second signal.
    wait_for_state("COMPLETED", job)
    assert field(job, "Restarts") == "1" and f"Epoch 1 | Steps: {STEPS} |" in log(job)
    assert_matches_an_uninterrupted_run(job, epoch, step)


def test_the_template_is_resubmitted_after_a_crash_and_ends_with_the_same_weights():
    now = f"(rank, step) == (1, {STEPS + 40}) and not os.path.exists('no crash')"
    text = resumable_job(f"if {now}: os.kill(os.getpid(), signal.SIGKILL)")
    wait_for_state("FAILED", first := submit(text))
    assert load("broken/snapshot.pt")["progress"][:2] == (1, 25), log(first)
    assert field(first, "Restarts") == "0" and not Path("broken/model.pt").exists()
    Path("no crash").touch()
    wait_for_state("COMPLETED", second := submit(text))
    assert_matches_an_uninterrupted_run(second, 1, 25)


def test_site_options_take_effect(two_gpus):
    reservation = "ReservationName=class Users=root Nodes=ALL StartTime=now Duration=10"
    shell("scontrol", "create", "reservation", *reservation.split(), "Flags=IGNORE_JOBS")
    write_files(".", {"project/train.py": "import os\nprint(os.environ['FROM_SETUP'])"})
    comment = 'it\'s "#1" \\ $(touch pwned)'
    flags = ["--sbatch=--reservation=class", f"--sbatch=--comment={comment}", "--srun=--label"]
    flags += ["--sbatch=--export=NONE", "--gpus-per-node=1", "--nodes=2", "-m", "project.train"]
    flags += ["--setup", f"export FROM_SETUP=arrived PATH={os.environ['PATH']}"]
    flags += [f"--env={name}={os.environ[name]}" for name in ("STAND_IN_GPUS", "PYTHONPATH")]
    flags += ["--setup", "#SBATCH --time=7"]
    try:
        wait_for_state("COMPLETED", job := submit(render("slurm", "--gpu-type=a100", *flags)))
        with pytest.raises(AssertionError, match="configuration is not available"):
            submit(render("slurm", "--gpu-type=h100", *flags))
        requested = [field(job, name) for name in ("Reservation", "TresPerNode", "TimeLimit")]
        assert requested == ["class", "gres:gpu:a100:1", "00:07:00"]
        assert f"Comment={comment}" in shell("scontrol", "show", "job", job)
    finally:
        eventually(lambda: not shell("squeue", "--noheader", "--reservation=class"))
        shell("scontrol", "delete", "ReservationName=class")
    assert sorted(re.findall(r"(\d): arrived", log(job))) == ["0", "1"]


SAVES_WHEN_SIGNALLED = """
import os, signal, sys, time
from pathlib import Path

def save(number, frame):
    Path(f"saved{os.environ['RANK']}").write_text(signal.Signals(number).name)
    # Once one node exits, the others get SIGTERM. Do not let that overwrite the record, and
    # wait for the other ranks before exiting, as a real script's collective does.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while len(list(Path().glob("saved?"))) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.05)
    sys.exit(143)

if not os.environ.get("SLURM_RESTART_COUNT"):
    signal.signal(signal.SIGTERM, save)
    signal.signal(signal.SIGUSR1, save)
    Path(f"ready{os.environ['RANK']}").touch()
    time.sleep(600)
"""


def test_a_preempted_job_saves_and_is_requeued():
    Path("saves.py").write_text(SAVES_WHEN_SIGNALLED)
    job = submit(render("slurm", "--partition", "spare", "--cpu", 16, "saves.py"))
    eventually(Path("ready0").exists, 120)
    wait_for_state("COMPLETED", submit("#!/bin/sh\n#SBATCH --nodes=2\ntrue"))
    wait_for_state("COMPLETED", job)
    assert Path("saved0").read_text() == "SIGTERM" and field(job, "Restarts") == "1"


def test_torchrun_restarts_a_plain_script_on_two_nodes():
    Path("plain.py").write_text(
        "import os, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.barrier()\n"
        "if dist.get_rank() == 1 and not os.path.exists('failed'):\n"
        "    open('failed', 'w').close()\n"
        "    os._exit(1)\n"
        "dist.barrier()\n"
        "print('finished', flush=True)\n"
        "os._exit(0)\n"
    )
    job = submit(render("slurm", "--nodes", 2, "--torchrun=--max-restarts=3", "plain.py"))
    wait_for_state("COMPLETED", job)
    assert Path("failed").exists() and log(job).count("finished") == 2


def test_arguments_signals_and_the_helper_reach_an_apptainer_container(monkeypatch, cli):
    monkeypatch.setenv("APPTAINER_USERNS", "1")  # As it runs for a user who is not root.
    for kind in ("CACHEDIR", "CONFIGDIR"):
        monkeypatch.setenv(f"APPTAINER_{kind}", str(Path("apptainer").absolute()))
    folders = shell(Path(__file__).with_name("base_image.sh"), "localhost/base").split()
    shell("buildah", "push", "localhost/base", "docker-archive:base.tar")
    shell("apptainer", "build", "--sandbox", "an image", "docker-archive:base.tar")
    write_files("an image", {"opt/saves.py": SAVES_WHEN_SIGNALLED})
    image_mounts = ",".join(f"{folder}:{folder}:ro" for folder in folders)
    monkeypatch.setenv("APPTAINER_BIND", image_mounts)
    flags = ("--nodes", 2, "--container", "an image")
    echoing = submit(echo_job("slurm", *flags))
    job = submit(render("slurm", *flags, "--requeue", "yes", "/opt/saves.py"))
    wait_for_state("COMPLETED", echoing)
    assert_echoed(log(echoing), ranks=2)
    eventually(lambda: len(list(Path().glob("ready?"))) == 2, 120)
    shell("scancel", "--batch", "--signal=USR1", job)  # As Slurm does before the time limit.
    wait_for_state("COMPLETED", job)
    assert [Path(f"saved{rank}").read_text() for rank in (0, 1)] == ["SIGUSR1"] * 2
    assert field(job, "Restarts") == "1"

    job = submit(render("slurm", "--container", "an image", "--gpus-per-node", 2, "/opt/saves.py"))
    wait_for_state("FAILED", job)
    assert re.search(r"node[12]: torch \S+ sees 0 of 2 GPUs", log(job)), log(job)

    # The image lacks ddp_tutorial. Follow the advice that `job` prints for a numbered script.
    script = shutil.copy(SCRIPTS / "05_multi_node.py", ".")
    advice = cli("job", "slurm", "--container", "an image", script)[2].partition("with: ")[2]
    advice = advice.replace("APPTAINER_BIND=", f"APPTAINER_BIND={image_mounts},")
    job = submit(render("slurm", "--container", "an image", *shlex.split(advice), script, "--", 1))
    wait_for_state("COMPLETED", job)
    assert accuracy(log(job)) > 0.5


@pytest.mark.parametrize("text", [STATIC_JOB_FILE, TASK_JOB_FILE], ids=["static", "tasks"])
def test_hand_written_files_that_the_grader_accepts_really_train(text):
    """The test of lesson 08, below, submits the published solution."""
    shutil.copy(SCRIPTS / "templates/train_ddp.py", ".")
    wait_for_state("COMPLETED", job := submit(text))
    locations = re.findall(r"Rank (\d) of 4 on (\w+)", log(job))
    assert sorted(locations) == [("0", "node1"), ("1", "node1"), ("2", "node2"), ("3", "node2")]
    assert accuracy(log(job)) > 0.5 and "Epoch 2" in log(job)
    requested = [field(job, name) for name in ("TresPerNode", "NumCPUs", "TimeLimit")]
    assert requested == ["gres:gpu:2", "16", "00:20:00"]


@pytest.mark.parametrize(
    "options",
    [
        "-N2 --gres=gpu",
        "-N2 -n4 -G4",
        "-N2 -n1 --gres gpu:2 -c 3",
        "-n2 --tasks-per-node=1 --gpus-per-node=2",
        "-N2 -n4 --gpus-per-task=1",
        "-N2 --ntasks-per-gpu=1 --gres=gpu:2",
    ],
)
def test_the_mock_slurm_allocates_tasks_as_real_slurm_does(options):
    report = "srun bash -c 'echo task $SLURM_NODEID $SLURM_GPUS_ON_NODE $SLURM_CPUS_ON_NODE'"
    wait_for_state("COMPLETED", job := submit(f"#!/bin/bash\n#SBATCH {options}\n{report}"))
    found = re.findall(r"task (\d) (\d) (\d+)", log(job))
    nodes, gpus, cores = (list(map(int, column)) for column in zip(*found))
    tasks = [nodes.count(node) for node in range(max(nodes) + 1)]
    request, _ = mock_slurm.read_options(options.split())
    assert mock_slurm.allocate(request) == mock_slurm.Allocation(tasks, min(gpus), min(cores))


def test_lesson_08_submits_its_jobs_and_cancels_no_others(monkeypatch):
    bystander = submit("#!/bin/sh\nsleep 999")
    monkeypatch.setenv("DDP_TUTORIAL_SLURM", "1")
    output = execute_lesson("08_slurm.ipynb", gpu_job_file=gpu_solution())
    assert "Not submitted" not in output and output.count(": COMPLETED") == 8
    assert "Rank 3 of 4 on node2" in output
    assert re.search(r"node2 +0 +cpu +eth0 \(10.77.0.2\)", output)
    assert shell("squeue", "--noheader", "--states=R,PD", "--format=%i").split() == [bystander]
