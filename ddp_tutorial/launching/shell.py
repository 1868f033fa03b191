"""Run commands from a cell. Unlike with `!command`, a failing command raises an error."""

import os
import re
import shlex
import socket
import subprocess
import sys
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from ddp_tutorial.errors import UsageError
from ddp_tutorial.launching.output import print_labelled
from ddp_tutorial.launching.processes import python_module
from ddp_tutorial.launching.reaper import JOB_ID_VAR
from ddp_tutorial.launching.reports import LaunchError, clean_interrupt
from ddp_tutorial.launching.supervisor import Supervisor
from ddp_tutorial.machine import PASSIVE_OPENMP, usable_cores
from ddp_tutorial.world import LOOPBACK_INTERFACE

# Run these with the kernel's own Python, because PATH may point to a different environment.
PROGRAMS = {
    "python": [sys.executable],
    "torchrun": [sys.executable, "-m", "torch.distributed.run"],
    "ddp-tutorial": [sys.executable, "-m", "ddp_tutorial"],
}
OUTER_JOB_VARIABLE = re.compile(
    r"PET_.*|TORCHELASTIC_.*|MASTER_.*|(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)"
)
_reserved_ports: list[socket.socket] = []


class CommandError(LaunchError):
    """A command failed, or did not finish in time."""


def run(
    *commands: str,
    labels: Sequence[str] | None = None,
    timeout: float | None = 600,
    fails: bool = False,
    only: str = "",
    echo: bool = True,
) -> str:
    """Run the commands concurrently, print their output, and return it as one string.

    Raises CommandError if a command fails or `timeout` seconds pass, and stops the other commands.
    See `Job` for how a command is parsed and which environment it gets.

    Args:
        labels: A prefix for each command's lines. The default is "node 0", "node 1" and so on.
        fails: Expect a failure, and raise CommandError if every command succeeds.
        only: A regular expression. Only matching lines are printed, but all are returned.
        echo: Print each command before its output.
    """
    if not labels:
        labels = [f"node {n}" for n in range(len(commands))] if len(commands) > 1 else [""]
    with Job(only=only, echo=echo) as job:
        for command, label in zip(commands, labels, strict=True):
            job.start(command, label)
        job.finish(timeout, fails=fails)
    return job.output


class Job(Supervisor[subprocess.Popen]):
    """Runs commands in the background, inside a `with` block.

    The commands and all their descendants are killed when the block ends or the kernel dies.

    A command is split into words by shell rules and may begin with NAME=value, but no shell runs,
    so there are no pipes or expansions. `python`, `torchrun` and `ddp-tutorial` come from the
    current environment, and their ranks use loopback unless GLOO_SOCKET_IFNAME or
    NCCL_SOCKET_IFNAME says otherwise. An enclosing job's variables, such as RANK and PET_NNODES,
    are not inherited.
    """

    def __init__(self, *, only: str = "", echo: bool = True) -> None:
        super().__init__()
        self.only, self.echo = only, echo
        self.stopped: list[subprocess.Popen] = []
        self.job_id = uuid.uuid4().hex
        self.labels: list[str] = []
        self.lines: list[str] = []

    def __enter__(self) -> "Job":
        self.reaper = subprocess.Popen(
            python_module("ddp_tutorial.launching.reaper", self.job_id),
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        self.on_exit = ExitStack()  # Runs every clean-up step, even if one is interrupted.
        self.on_exit.enter_context(clean_interrupt("the commands were stopped."))
        self.on_exit.callback(self.reaper.communicate)
        self.on_exit.callback(self.close)
        return self

    def __exit__(self, *error: Any) -> None:
        self.on_exit.__exit__(*error)

    @property
    def output(self) -> str:
        return "\n".join(self.lines)

    def start(self, command: str, label: str = "") -> subprocess.Popen:
        """Start a command and return at once. `label` is the prefix of its output lines."""
        if self.echo:
            print_labelled(label, f"$ {command}")
        words, variables = split_command(command)
        inherited = {k: v for k, v in os.environ.items() if not OUTER_JOB_VARIABLE.fullmatch(k)}
        defaults = {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": str(max(1, usable_cores() // 4))}
        # Hide torch's warnings about connection retries, which depend only on start-up order.
        if words[0] in PROGRAMS:
            defaults["TORCH_CPP_LOG_LEVEL"] = "ERROR"
        # These ranks are local, whatever the host name resolves to. Ranks under srun may not be.
        if words[0] in PROGRAMS and sys.platform != "win32":
            defaults["GLOO_SOCKET_IFNAME"] = defaults["NCCL_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
        try:
            process = subprocess.Popen(
                [*PROGRAMS.get(words[0], words[:1]), *words[1:]],
                env=PASSIVE_OPENMP | defaults | inherited | variables | {JOB_ID_VAR: self.job_id},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise CommandError(f"cannot start {words[0]}: {error.strerror}.") from None
        assert process.stdout
        self.labels.append(label)
        self.watch(process, process.stdout)
        return process

    def on_line(self, number: int, line: str) -> None:
        label = self.labels[number]
        self.lines.append(f"[{label}] {line}" if label else line)
        if re.search(self.only, line):
            print_labelled(label, line)

    def wait_for(self, pattern: str, timeout: float | None = 300) -> re.Match:
        """Print output until a new line matches the regular expression, and return the match."""
        seen = len(self.lines)

        def match() -> re.Match | None:
            return re.search(pattern, "\n".join(self.lines[seen:]), re.MULTILINE)

        self.wait_until(lambda: match() or not self.open_outputs, timeout)
        if not (found := match()):
            raise self.error(f"no line matched {pattern!r}.")
        return found

    def stop(self, process: subprocess.Popen, timeout: float = 120) -> None:
        """Send SIGTERM to one command, and wait for it. Its exit code is then ignored."""
        self.stopped.append(process)
        process.terminate()
        if not self.wait_until(lambda: process.poll() is not None, timeout):
            raise self.error(f"a command ignored SIGTERM for {timeout:g} s.")

    def finish(self, timeout: float | None = 600, *, fails: bool = False) -> None:
        """Wait until all commands have succeeded or one has failed."""

        def failed() -> list[int]:
            return [
                number
                for number, (code, _) in sorted(self.exits.items())
                if code != 0 and self.processes[number] not in self.stopped
            ]

        if not self.wait_until(lambda: not self.running() or failed(), timeout):
            raise self.error(f"still running after {timeout:g} s, so it was stopped.")
        done = set(self.exits)
        self.wait_until(lambda: not self.open_outputs & done, 3)
        if failed() and not fails:
            first = failed()[0]
            name, code = self.labels[first] or "the command", self.processes[first].returncode
            raise self.error(f"{name} exited with code {code}.")
        if fails and not failed():
            raise self.error("the command should have failed, but it succeeded.")

    def error(self, message: str) -> CommandError:
        # Include earlier error lines, because torchrun's long summary follows the rank's own error.
        errors = [line for line in self.lines[:-25] if re.search(r"\b(\w*Error|error): ", line)]
        return CommandError("\n".join([message, *errors[:4], "Its last lines:", *self.lines[-25:]]))


def split_command(command: str) -> tuple[list[str], dict[str, str]]:
    lexer = shlex.shlex(command.replace("\\\n", " "), posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if sys.platform == "win32":  # On Windows, a backslash is a path separator.
        lexer.escape = ""
    words, variables = list(lexer), {}
    while words and re.match(r"[A-Za-z_]\w*=", words[0]):
        name, _, value = words.pop(0).partition("=")
        variables[name] = value
    if not words:
        raise UsageError(f"There is no program in {command!r}. Name one.")
    return words, variables


def free_port() -> int:
    """Return a free TCP port for a rendezvous.

    On Linux the port stays reserved until this process exits, so that the system does not give it
    to another user of the machine.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port: int = holder.getsockname()[1]
    if sys.platform == "linux":  # The socket is bound but not listening, so torch can still use it.
        _reserved_ports.append(holder)
    else:
        holder.close()
    return port
