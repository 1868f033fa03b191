"""Under torchrun, each worker supervises one rank. They share results through the job's store."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
        job = uuid.UUID(self.store.compare_set("job", "", uuid.uuid4().hex).decode())
        # It names a folder for loader workers' sockets, whose paths must be under 108 bytes.
        self.job_id = job.hex[:12]

    def keys(self, subject: str) -> list[str]:
        return [f"{subject}/{rank}" for rank in range(self.world_size)]

    def share_measurement(self, data: bytes) -> None:
        self.store.set(self.keys("measurement")[self.rank], data.decode())

    def share_failure(self, message: str) -> str:
        """Return the job's first failure, of which the others are usually consequences."""
        with suppress(dist.DistError):
            return self.store.compare_set("failure", "", message).decode()
        return message

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Whatever ends this block early also stops the other ranks, which would wait for it."""
        try:
            yield
        except UsageError as error:
            raise UsageError(self.share_failure(str(error))) from None
        except dist.DistError as error:
            raise UsageError(f"Lost the connection to the job's first node: {error}") from None
        except BaseException:
            self.share_failure(f"The profiler was stopped on rank {self.rank}.")
            raise

    def raise_if_failed(self) -> None:
        if self.store.check(["failure"]):
            raise UsageError(self.store.get("failure").decode())

    def have_all_measured(self) -> bool:
        return self.store.check(self.keys("measurement"))

    def measurements(self) -> list[Measurement]:
        return [
            Measurement.from_json(data) for data in self.store.multi_get(self.keys("measurement"))
        ]

    def announce(self, subject: str) -> None:
        with suppress(dist.DistError):
            self.store.set(self.keys(subject)[self.rank], "")

    def wait_for_all(self, subject: str) -> None:
        """A barrier that gives up on a node that has died."""
        self.announce(subject)
        with suppress(dist.DistError):
            self.store.wait(self.keys(subject), FAREWELL_TIMEOUT)
