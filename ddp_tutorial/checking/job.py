"""Starting the script's processes, and watching until they end, hang, or have run long enough."""

import json
import os
import subprocess
import sys
import time
import uuid
from collections import deque
from contextlib import suppress
from enum import Enum, auto

import psutil

from ddp_tutorial.checking.divergence import find_divergence
from ddp_tutorial.checking.events import Finished, Step
from ddp_tutorial.checking.launchers import environment_for, write_scontrol
from ddp_tutorial.checking.plan import GENTLE_FACTOR, Cutting, Plan, Scratch
from ddp_tutorial.checking.records import Records
from ddp_tutorial.launching.processes import RankProcess, python_module, rank_starter
from ddp_tutorial.launching.reaper import JOB_ID_VAR
from ddp_tutorial.launching.supervisor import Supervisor

LOOK_EVERY = 0.1  # Seconds.
LAST_LINES = 15
# How long all ranks must wait, with none computing, to count as hung.
SECONDS_IF_DIVERGED, SECONDS_OTHERWISE = 1, 8
IDLE_SHARE = 0.1  # Of one core.
SECONDS_TO_BLAME = 0.5  # For the rank at fault to speak, once a peer has complained.
# A loop inside a library cannot be cut. It is stopped some time after it has taken this many steps.
PLENTY_OF_STEPS, SECONDS_AFTER_PLENTY = 250, 15
LEAST_MEMORY = 200 * 2**20


class Ending(Enum):
    EXITED = auto()
    FAILED = auto()
    HUNG = auto()
    PLENTY = auto()
    OUT_OF_TIME = auto()
    OUT_OF_MEMORY = auto()


class CheckedJob(Supervisor[RankProcess]):
    def __init__(self, plan: Plan, scratch: Scratch) -> None:
        super().__init__()
        self.plan, self.scratch = plan, scratch
        self.records = Records(scratch.journals)
        self.last_lines: deque[str] = deque(maxlen=LAST_LINES)
        self.family: dict[int, psutil.Process] = {}
        self.still_since: tuple[float, float, int] | None = None
        self.plenty_since: float | None = None

    def on_line(self, number: int, line: str) -> None:
        if line.strip():
            self.last_lines.append(line[:300].replace(str(self.scratch.shadow), ""))

    def run(self) -> Ending:
        token = uuid.uuid4().hex
        sweeper = subprocess.Popen(
            python_module("ddp_tutorial.launching.reaper", token),
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        try:
            self.start(token)
            ending = self.await_ending()
            self.records.catch_up()  # Before the killing, which would make the others complain.
            return ending
        finally:
            self.end_family()
            self.close()
            sweeper.communicate()

    def start(self, token: str) -> None:
        if self.plan.launcher == "slurm":
            write_scontrol(self.plan, self.scratch)
        start_process = rank_starter()
        path = [entry for entry in map(str, sys.path) if os.path.isabs(entry)]
        for number in range(self.plan.processes):
            environment = environment_for(self.plan, self.scratch, number) | {JOB_ID_VAR: token}
            settings = {"environment": environment, "folder": os.getcwd(), "path": path}
            (self.scratch.root / f"{number}.settings").write_text(json.dumps(settings))
            process = start_process(
                self.scratch.root, number, "ddp_tutorial.checking.watching.rank"
            )
            self.watch(process, process.output)

    def await_ending(self) -> Ending:
        deadline = time.monotonic() + self.plan.timeout
        while not self.wait_until(lambda: not self.running(), LOOK_EVERY):
            self.records.catch_up()
            if self.has_failure():
                self.wait_until(lambda: not self.running(), SECONDS_TO_BLAME)
                return Ending.FAILED
            if self.is_hung():
                return Ending.HUNG
            if self.has_plenty():
                return Ending.PLENTY
            if time.monotonic() > deadline:
                return Ending.OUT_OF_TIME
            if psutil.virtual_memory().available < LEAST_MEMORY:
                return Ending.OUT_OF_MEMORY
        self.wait_until(lambda: not self.open_outputs, 0.5)
        self.records.catch_up()
        return Ending.FAILED if self.has_failure() else Ending.EXITED

    def has_failure(self) -> bool:
        """A script that starts its own ranks may not look at how they ended."""
        endings = [rank.last(Finished) for rank in self.records.joined()]
        has_error = any(ending and ending.error for ending in endings)
        return has_error or any(code for code, _ in self.exits.values())

    def has_plenty(self) -> bool:
        ranks = self.records.ranks()
        has_steps = ranks and all(len(rank.all(Step)) >= PLENTY_OF_STEPS for rank in ranks)
        if not has_steps or self.plan.cutting is Cutting.NEVER:
            return False
        self.plenty_since = self.plenty_since or time.monotonic()
        # A gentle run's own loops are cut later, and must not be taken for a library's.
        factor = GENTLE_FACTOR if self.plan.cutting is Cutting.GENTLY else 1
        return time.monotonic() - self.plenty_since > SECONDS_AFTER_PLENTY * factor

    def is_hung(self) -> bool:
        unfinished = [rank for rank in self.records.joined() if not rank.last(Finished)]
        if not unfinished or not all(rank.is_waiting or is_gone(rank.pid) for rank in unfinished):
            self.still_since = None
            return False
        now, used, events = (
            time.monotonic(),
            self.cpu_seconds(),
            sum(r.position for r in unfinished),
        )
        then, used_then, events_then = self.still_since or (now, used, -1)
        if events != events_then or used - used_then > IDLE_SHARE * max(1, now - then):
            self.still_since = now, used, events
            return False
        has_diverged = find_divergence(self.records.ranks())
        return now - then > (SECONDS_IF_DIVERGED if has_diverged else SECONDS_OTHERWISE)

    def find_family(self) -> None:
        for number in self.running():
            with suppress(psutil.Error):
                parent = psutil.Process(self.processes[number].pid)
                self.family |= {each.pid: each for each in (parent, *parent.children(True))}

    def cpu_seconds(self) -> float:
        if self.still_since is None:
            self.find_family()
        total = 0.0
        for process in self.family.values():
            with suppress(psutil.Error):
                total += sum(process.cpu_times()[:2])
        return total

    def end_family(self) -> None:
        """A fork that has left its process group would escape the others that tidy up."""
        self.find_family()
        for process in self.family.values():
            with suppress(psutil.Error):
                process.kill()


def is_gone(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return True
