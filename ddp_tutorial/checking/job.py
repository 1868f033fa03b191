"""Starts the script's processes and supervises them until they exit, hang or reach a limit."""

import time
from contextlib import suppress
from enum import Enum, auto

import psutil

from ddp_tutorial.checking.divergence import find_divergence
from ddp_tutorial.checking.event_logs import EventLogs
from ddp_tutorial.checking.events import FirstStep, ScriptEnded, Step
from ddp_tutorial.checking.launchers import environment_for, write_scontrol
from ddp_tutorial.checking.plan import Plan, ScratchDir
from ddp_tutorial.instrumenting.job import ScriptJob
from ddp_tutorial.launching.processes import rank_starter

POLL_SECONDS = 0.1
# The job counts as hung once all ranks have been seen blocked and asleep for this long in total.
# A rank that is only short of CPU time is not asleep.
HANG_SECONDS_IF_DIVERGED, HANG_SECONDS = 1, 8
IDLE_CPU_FRACTION = 0.1  # A fraction of one core.
# After one rank fails, the others get this long, not counting work, to report their own errors.
SECONDS_TO_COLLECT_ERRORS = 0.5
ASLEEP = (psutil.STATUS_SLEEPING, psutil.STATUS_IDLE, psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
MIN_FREE_MEMORY = 200 * 2**20


class StopReason(Enum):
    EXITED = auto()
    FAILED = auto()
    HUNG = auto()
    STEP_LIMIT = auto()
    TIMEOUT = auto()
    OUT_OF_MEMORY = auto()


class CheckedJob(ScriptJob):
    scratch: ScratchDir

    def __init__(self, plan: Plan, scratch: ScratchDir) -> None:
        super().__init__(scratch)
        self.plan = plan
        self.logs = EventLogs(scratch.event_logs)
        self.idle_since: tuple[float, float, int] | None = None
        self.idle_polls = 0

    def run(self) -> StopReason:
        history = self.plan.history
        history.deadline = deadline = history.deadline or time.monotonic() + self.plan.timeout
        if self.plan.purpose:
            history.purposes.append(self.plan.purpose)
        with self.supervising():
            self.start()
            stop_reason = self.wait_until_done(deadline)
            history.timed_out |= stop_reason is StopReason.TIMEOUT
            # Read the logs before killing any rank, which would make its peers report errors.
            self.logs.read_new_events()
            return stop_reason

    def start(self) -> None:
        if self.plan.launcher == "slurm":
            write_scontrol(self.plan, self.scratch)
        starter = rank_starter()
        for index in range(self.plan.process_count):
            environment = environment_for(self.plan, self.scratch, index)
            self.start_process(starter, "ddp_tutorial.checking.recording.rank", index, environment)

    def wait_until_done(self, deadline: float) -> StopReason:
        while not self.wait_until(lambda: not self.running(), POLL_SECONDS):
            self.logs.read_new_events()
            if self.has_failure():
                self.collect_errors(deadline)
                return StopReason.FAILED
            if self.is_hung():
                is_held = any(rank.note("step limit") for rank in self.logs.ranks())
                return StopReason.STEP_LIMIT if is_held else StopReason.HUNG
            if self.is_past_step_limit():
                return StopReason.STEP_LIMIT
            if time.monotonic() > deadline:
                return StopReason.TIMEOUT
            if psutil.virtual_memory().available < MIN_FREE_MEMORY:
                return StopReason.OUT_OF_MEMORY
        self.wait_until(lambda: not self.open_outputs, 0.5)
        self.logs.read_new_events()
        return StopReason.FAILED if self.has_failure() else StopReason.EXITED

    def collect_errors(self, deadline: float) -> None:
        """Let the other ranks get as far as they can, however slowly the machine runs them."""
        is_training = any(rank.events_of(Step) for rank in self.logs.ranks())
        self.update_process_tree()
        polls = 0
        while polls * POLL_SECONDS < SECONDS_TO_COLLECT_ERRORS and time.monotonic() < deadline:
            if self.wait_until(lambda: not self.running(), POLL_SECONDS):
                return
            polls += not is_training or self.is_asleep()

    def has_failure(self) -> bool:
        """Check the logs too, because a script that spawns its ranks may ignore their errors."""
        ends = [rank.last_event(ScriptEnded) for rank in self.logs.initialized()]
        has_error = any(end and end.error for end in ends)
        return has_error or any(code for code, _ in self.exits.values())

    def is_past_step_limit(self) -> bool:
        ranks = self.logs.ranks()
        if self.plan.first_step_only:  # A single process may have no process group.
            finished = [log for log in self.logs.by_pid.values() if log.events_of(FirstStep)]
            return len(finished) >= (ranks[0].group_init.world_size if ranks else 1)
        if ranks and self.plan.stop_after_steps:
            steps = min(len(rank.events_of(Step)) for rank in ranks)
            all_joined = len(ranks) == ranks[0].group_init.world_size
            return all_joined and steps >= self.plan.stop_after_steps
        return bool(ranks) and all(rank.note("step limit") for rank in ranks)

    def is_hung(self) -> bool:
        unfinished = [rank for rank in self.logs.initialized() if not rank.last_event(ScriptEnded)]
        if not unfinished or not all(
            rank.is_waiting or rank.note("step limit") or has_exited(rank.pid)
            for rank in unfinished
        ):
            self.idle_since = None
            return False
        now = time.monotonic()
        if self.idle_since is None or self.idle_polls % 10 == 1:
            self.update_process_tree()
        cpu_time = self.cpu_seconds()
        log_size = sum(rank.position for rank in unfinished)
        idle_start, cpu_time_before, log_size_before = self.idle_since or (now, cpu_time, -1)
        is_computing = cpu_time - cpu_time_before > IDLE_CPU_FRACTION * max(1, now - idle_start)
        if log_size != log_size_before or is_computing:
            self.idle_since = now, cpu_time, log_size
            self.idle_polls = 0
            return False
        self.idle_polls += self.is_asleep()
        has_diverged = find_divergence(self.logs.ranks())
        patience = HANG_SECONDS_IF_DIVERGED if has_diverged else HANG_SECONDS
        return self.idle_polls * POLL_SECONDS > patience

    def is_asleep(self) -> bool:
        """Whether no process is running, or waiting for a core or a disk."""
        for process in self.process_tree.values():
            with suppress(psutil.Error):
                if process.status() not in ASLEEP:
                    return False
        return True

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in self.process_tree.values():
            with suppress(psutil.Error):
                total += sum(process.cpu_times()[:2])
        return total


def has_exited(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return True
