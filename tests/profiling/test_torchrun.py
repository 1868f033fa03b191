"""`torchrun ... -m ddp_tutorial profile`, on one node and on two in network namespaces."""

import json
import os
import shutil
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

from ddp_tutorial.instrumenting.environment import torchrun_variables
from ddp_tutorial.launching.shell import run
from ddp_tutorial.world import LOOPBACK_INTERFACE
from support import ROOT, require, words
from support.profiling import (
    PLAIN_LOOP,
    assert_named_first,
    assert_nothing_is_left,
    wait_for_checkpoint,
)

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
PROFILE = ["-m", "ddp_tutorial", "profile"]
ONE_NODE = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", *PROFILE]


def static(node):
    return [f"--node-rank={node}", "--master-addr=10.0.0.1", "--master-port=29500"]


def c10d(node):
    address, is_host = f"--local-addr=10.0.0.{node + 1}", f"--rdzv-conf=is_host={int(node == 0)}"
    return ["--rdzv-backend=c10d", "--rdzv-endpoint=10.0.0.1:29400", address, is_host]


def on_two_nodes(rendezvous, args, temp):
    """Return each node's exit code and output. Each has a temporary folder of its own."""
    require(
        sys.platform == "linux" and os.geteuid() == 0 and shutil.which("ip"), "root and iproute2"
    )
    commands = []
    for node in (0, 1):
        (temp / str(node)).mkdir()
        variables = ["GLOO_SOCKET_IFNAME=eth0", f"TMPDIR={temp / str(node)}"]
        launch = words("env", *variables, *TORCHRUN, "--nnodes=2", *rendezvous(node), *PROFILE)
        commands.append(f"set +e; {launch} {words(*args)} >../output{node} 2>&1; echo $? >code")
    hosts = words(ROOT / "tests/scripts/two_hosts.sh", *commands)
    run(f"unshare --net --mount --pid --fork --kill-child --mount-proc {hosts}", timeout=280)
    for node in (0, 1):
        assert_nothing_is_left(temp / str(node))
    codes = [int(Path(f"host{node}/code").read_text()) for node in (0, 1)]
    return codes, [Path(f"output{node}").read_text() for node in (0, 1)]


@pytest.mark.slow
def test_a_straggler_on_another_node_with_the_static_rendezvous(temp):
    options = ["--steps", 4, "--json", "report.json", "--trace", "traces"]
    args = [*options, PLAIN_LOOP, "--", "straggler", "--workers=1"]
    codes, outputs = on_two_nodes(static, args, temp)
    assert codes == [0, 0], outputs
    assert "on 2 nodes" in outputs[0] and "straggler at" not in outputs[1]
    report = json.loads(Path("host0/report.json").read_text())
    assert_named_first(report, "straggler", PLAIN_LOOP)
    assert "rank 1 on host1" in report["findings"][0]["message"]
    written = sorted(str(path) for path in Path().glob("host?/**/*.*"))
    assert written == ["host0/report.json", "host0/traces/rank0.json", "host1/traces/rank1.json"]
    assert json.loads(Path("host1/traces/rank1.json").read_text())["traceEvents"]


@pytest.mark.slow
def test_a_crash_on_another_node_with_the_c10d_rendezvous(temp):
    codes, outputs = on_two_nodes(c10d, [PLAIN_LOOP, "--", "crash"], temp)
    assert all(codes), outputs
    assert all("error: Rank 1 crashed" in output for output in outputs), outputs
    assert "".join(outputs).count("ValueError: a planted bug") == 1


def test_a_script_that_only_one_node_lacks_stops_the_other(cli, temp, monkeypatch):
    """The two workers take turns in this process, so neither can wait for the other."""
    monkeypatch.setattr("ddp_tutorial.profiling.peers.FAREWELL_TIMEOUT", timedelta(seconds=0.1))
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    for rank, script in (1, "missing.py"), (0, PLAIN_LOOP):
        for name, value in torchrun_variables(rank, 2, 1, store.port).items():
            monkeypatch.setenv(name, str(value))
        code, _, errors = cli("profile", "--timeout", 60, script, "--", "none")
        assert code == 2 and "error: There is no file missing.py" in errors
    assert_nothing_is_left(temp)


@pytest.mark.slow
def test_stopping_torchrun_leaves_nothing(temp, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    command = [*ONE_NODE, PLAIN_LOOP, "--", "hang", "--workers=1"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as torchrun:
        try:
            wait_for_checkpoint(temp)
        finally:
            torchrun.terminate()
        torchrun.wait(timeout=120)
    assert_nothing_is_left(temp)
