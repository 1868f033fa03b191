"""`run`, `Job` and `free_port`."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from ddp_tutorial.launching.shell import CommandError, Job, free_port, run
from support import is_alive, linux, words


def test_the_command_is_echoed_and_its_arguments_are_not_expanded(capsys):
    code = "import os, sys; print(os.environ['A'], sys.argv[1:])"
    command = "A='x y' " + words("python", "-c", code, "$(id)", "#é z")
    assert run(command) == "x y ['$(id)', '#é z']"
    assert capsys.readouterr().out.startswith(f"$ {command}\n")


def test_an_outer_jobs_variables_are_not_inherited(monkeypatch):
    monkeypatch.setenv("PET_NNODES", "8")
    monkeypatch.setenv("RANK", "3")
    assert run("sh -c 'echo \"[$PET_NNODES$RANK]\"'") == "[]"


@linux  # For setsid.
def test_a_failure_stops_the_others_and_their_children(tmp_path):
    sleeper = "sh -c 'setsid sleep 600 & echo $! > pid.new; mv pid.new pid; wait'"
    failing = "sh -c 'until [ -e pid ]; do sleep 0.05; done; echo why; exit 3'"
    with pytest.raises(CommandError, match=r"(?s)node 1 exited with code 3.*\[node 1\] why"):
        run(sleeper, failing)
    assert not is_alive(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize(
    "command, options, message",
    [
        ("sleep 600", {"timeout": 0.2}, "still running"),
        ("true", {"fails": True}, "should have failed"),
        ("no-such-program", {}, "cannot start no-such-program"),
    ],
)
def test_errors(command, options, message):
    with pytest.raises(CommandError, match=message):
        run(command, **options)


@pytest.mark.parametrize("handler", [signal.default_int_handler, signal.SIG_IGN])
def test_the_sigint_handler_is_restored(handler):
    before = signal.signal(signal.SIGINT, handler)
    try:
        run("true")
        assert signal.getsignal(signal.SIGINT) is handler
    finally:
        signal.signal(signal.SIGINT, before)


def test_an_interrupt_inside_a_job_kills_its_commands():
    with pytest.raises(KeyboardInterrupt, match="the commands were stopped"), Job() as job:
        sleeper = job.start("sleep 600")
        raise KeyboardInterrupt
    assert not is_alive(sleeper.pid)


def test_a_thread_can_run_commands():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(run, "echo hello").result() == "hello"


def test_free_ports_are_distinct_and_usable():
    ports = [free_port() for _ in range(200)]
    assert len(set(ports)) == 200
    with socket.create_server(("127.0.0.1", ports[0])) as server:
        assert server.getsockname()[1] == ports[0]


def test_only_local_ranks_are_set_to_use_loopback(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    assert run("sh -c 'echo [$GLOO_SOCKET_IFNAME]'") == "[]"  # sbatch would pass it to the nodes.
    assert run("""python -c 'import os; print(os.environ["GLOO_SOCKET_IFNAME"])'""").startswith(
        "lo"
    )
