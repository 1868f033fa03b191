"""Supervises the script's ranks on this machine until they have their measurements."""

import json
import os
import signal
import time
from collections.abc import Callable
from functools import partial

from ddp_tutorial.errors import UsageError
from ddp_tutorial.instrumenting.environment import protective_variables
from ddp_tutorial.instrumenting.job import ScriptJob
from ddp_tutorial.instrumenting.wording import pluralize
from ddp_tutorial.launching.processes import rank_starter, spawn_rank
from ddp_tutorial.profiling.measurements import Measurement
from ddp_tutorial.profiling.plan import Plan, ProfileScratch

RANK_MODULE = "ddp_tutorial.profiling.measuring.rank"
POLL_SECONDS = 0.05


class ProfiledJob(ScriptJob):
    scratch: ProfileScratch

    def __init__(self, plan: Plan, scratch: ProfileScratch) -> None:
        super().__init__(scratch)
        self.plan = plan
        self.ranks: list[int] = []
        self.steps = 0
        self.last_progress = time.monotonic()

    def start_rank(self, rank: int, variables: dict[str, object], *, warm: bool) -> None:
        """A warm rank starts sooner, but has the fork server's settings for OpenMP's threads."""
        variables = {**os.environ, **variables, **protective_variables(self.scratch, RANK_MODULE)}
        environment = {name: str(value) for name, value in variables.items()}
        starter = rank_starter() if warm else partial(spawn_rank, environment=os.environ)
        self.start_process(starter, RANK_MODULE, rank, environment)
        self.ranks.append(rank)

    def measurements(self) -> list[Measurement]:
        files = self.scratch.matching(self.scratch.measurement("*"))
        found = [Measurement.from_json(file.read_bytes()) for file in files]
        return sorted(found, key=lambda measurement: measurement.rank)

    def has_all_measurements(self) -> bool:
        """A script that starts its own ranks decides how many there are."""
        found = self.measurements()
        return bool(found) and len(found) >= max(found[0].world_size or 0, len(self.ranks))

    def wait_for(self, condition: Callable[[], bool], *, may_end: bool = False) -> None:
        """Raise UsageError, with the script's own error if it has one, if that cannot happen.

        With `may_end`, the condition may still come true after the script has ended here.
        """
        while True:
            failure = self.failure(may_end)  # Look first, because a rank may finish and then fail.
            if condition():
                return
            if failure:
                raise UsageError(failure)
            self.process_events(POLL_SECONDS)
            time.sleep(POLL_SECONDS)

    def failure(self, may_end: bool) -> str | None:
        exits = sorted(self.exits.items(), key=lambda item: item[1].time)
        # A killed rank leaves no message, and its peers then report only a lost connection.
        for number, (code, _) in exits:
            if code < 0:
                name = signal.Signals(-code).name
                hint = " The machine may have run out of memory." if name == "SIGKILL" else ""
                return self.with_output(f"Rank {self.ranks[number]} was killed by {name}.{hint}")
        if files := self.scratch.matching(self.scratch.failure("*")):
            return files[0].read_text()
        for number, (code, _) in exits:
            if code:
                return self.with_output(f"Rank {self.ranks[number]} exited with code {code}.")
        if not self.running() and not may_end:
            return self.with_output(
                "The script ended without an optimizer step. A profile measures from one call of a "
                "torch.optim optimizer's step() to the next. If the script found a finished run to "
                "resume, give it another output folder."
            )
        return self.stall()

    def stall(self) -> str | None:
        files = self.scratch.root.glob(self.scratch.status("*").name)
        statuses = sorted(json.loads(file.read_bytes()) for file in files)
        steps = max((steps for _, steps, _ in statuses), default=0)
        if steps != self.steps:
            self.steps, self.last_progress = steps, time.monotonic()
        if time.monotonic() - self.last_progress < self.plan.timeout:
            return None
        places = "".join(f"\n  Rank {rank} is at {place}." for rank, _, place in statuses[:8])
        return self.with_output(
            f"The script took no optimizer step for {self.plan.timeout:g} s, after "
            f"{pluralize(steps, 'step')}. If it is only slow, raise --timeout. If it hangs, "
            f"`ddp-tutorial check` may say why.{places}"
        )

    def with_output(self, message: str) -> str:
        self.wait_until(lambda: not self.open_outputs, 0.3)
        lines = "".join(f"\n  {line}" for line in dict.fromkeys(self.output_tail))
        return f"{message}\nIts last output was:{lines}" if lines else message
