"""Lesson 05's commands for two machines, run as printed, in two network namespaces."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from ddp_tutorial.course.lessons import read_cells
from ddp_tutorial.launching.shell import run
from support import ROOT, SCRIPTS, accuracy, require, words
from support.jobs import render

LESSON_CELLS = read_cells(ROOT / "notebooks/05_multi_node.ipynb")
LESSON_TEXT = "\n".join(cell["source"] for cell in LESSON_CELLS)
# Each recipe is a line to run on both machines, and then one command for each machine.
STATIC_RECIPE, C10D_RECIPE = re.findall(
    r"# On both machines\n(.*)\n\n# On the first\n(.*)\n\n# On the second\n(.*)", LESSON_TEXT
)
CONNECT = """
import os
import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
print("ranks connected", flush=True)
dist.barrier()
os._exit(0)
"""


@pytest.fixture(autouse=True)
def require_network_namespaces(monkeypatch):
    require(
        sys.platform == "linux" and os.geteuid() == 0 and shutil.which("ip"), "root and iproute2"
    )
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")


def on_two_hosts(recipe, script):
    setup, *commands = recipe
    copy = words("cp", script, "train_ddp.py")
    lines = [f"{copy}; {setup}; CUDA_VISIBLE_DEVICES= {command}" for command in commands]
    hosts = Path(__file__).with_name("two_hosts.sh")
    return run("unshare --net --mount --pid --fork --kill-child " + words(hosts, *lines))


@pytest.mark.slow
def test_the_template_on_two_nodes_with_the_static_rendezvous():
    output = on_two_hosts(STATIC_RECIPE, SCRIPTS / "templates/train_ddp.py")
    for rank in range(4):
        assert f"Rank {rank} of 4 on host{rank // 2}: cpu, gloo" in output
    assert "Epoch 0 | Steps: 32" in output and accuracy(output) >= 0.75
    written = sorted((path.parts[0], path.name) for path in Path().glob("host?/runs/*/*"))
    assert written == [("host0", ".lock"), ("host0", "model.pt")]


@pytest.mark.slow
def test_script_05_on_two_nodes_with_the_c10d_rendezvous():
    output = on_two_hosts(C10D_RECIPE, SCRIPTS / "05_multi_node.py")
    for rank in range(4):
        assert f"Host: host{rank // 2} | Rank: {rank} | Local rank: {rank % 2} |" in output
        assert f"[rank {rank}] Epoch 0 | Batchsize: 32 | Steps: 16" in output
    assert accuracy(output) >= 0.75
    assert [path.parts[0] for path in Path().glob("host?/runs/*/*")] == ["host0"]


@pytest.mark.slow
def test_a_slurm_job_connects_when_each_host_name_resolves_to_loopback():
    Path("connect.py").write_text(CONNECT)
    Path("job.sbatch").write_text(render("slurm", "--nodes", 2, Path("connect.py").absolute()))
    # Each host runs the whole job file, with a mock srun that starts only that host's task.
    Path("mock_slurm.sh").write_text("""
        printf '10.0.0.1 host0\\n10.0.0.2 host1\\n' | grep -v "$(hostname)" >>/etc/hosts
        scontrol() { printf 'host0\\nhost1\\n'; }
        srun() { shift 2; "$@"; }
        unset GLOO_SOCKET_IFNAME
        SLURM_JOB_ID=7 SLURM_CPUS_PER_TASK=1
        source ../job.sbatch
    """)
    hosts = words(Path(__file__).with_name("two_hosts.sh"), *["bash ../mock_slurm.sh"] * 2)
    output = run(f"unshare --net --mount --pid --fork --kill-child {hosts}")
    assert output.count("ranks connected") == 2


@pytest.mark.slow
def test_doctor_and_torchrun_work_when_the_host_name_does_not_resolve():
    Path("connect.py").write_text(CONNECT)
    torchrun = "torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2 connect.py"
    lesson = f"from ddp_tutorial.launching.shell import run; run({torchrun!r})"
    script = "ip link set lo up; hostname nameless; unset GLOO_SOCKET_IFNAME; ddp-tutorial doctor; "
    output = run(
        words("unshare", "--net", "--uts", "bash", "-ec", script + words("python", "-c", lesson))
    )
    assert "nameless does not resolve" in output and "1 + 2 = 3" in output
    assert output.count("ranks connected") == 2
