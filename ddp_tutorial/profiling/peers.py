"""Under torchrun, each worker supervises one rank. They share results through the job's store."""

import os
import uuid
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from ddp_tutorial.errors import UsageError
from ddp_tutorial.profiling.measurements import Measurement

FAREWELL_TIMEOUT = timedelta(seconds=20)


class Peers:
    def __init__(self) -> None:
        rendezvous = dist.rendezvous("env://")
        self.connection, self.rank, self.world_size = next(rendezvous)
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self.store = dist.PrefixStore(f"ddp-tutorial-profile/{attempt}", self.connection)
        # Only the first rank to get here has its proposal accepted.
        self.job_id = uuid.UUID(self.store.compare_set("job", "", uuid.uuid4().hex).decode()).hex

    def keys(self, subject: str) -> list[str]:
        return [f"{subject}/{rank}" for rank in range(self.world_size)]

    def share_measurement(self, data: bytes) -> None:
        self.store.set(self.keys("measurement")[self.rank], data.decode())

    def share_failure(self, message: str) -> str:
        """Return the job's first failure, of which the others are usually consequences."""
        return self.store.compare_set("failure", "", message).decode()

    def raise_if_failed(self) -> None:
        if self.store.check(["failure"]):
            raise UsageError(self.store.get("failure").decode())

    def have_all_measured(self) -> bool:
        return self.store.check(self.keys("measurement"))

    def measurements(self) -> list[Measurement]:
        return [
            Measurement.from_json(data) for data in self.store.multi_get(self.keys("measurement"))
        ]

    def wait_for_all(self, subject: str) -> None:
        """A barrier that gives up on a node that has died."""
        with suppress(dist.DistError):
            self.store.set(self.keys(subject)[self.rank], "")
            self.store.wait(self.keys(subject), FAREWELL_TIMEOUT)
