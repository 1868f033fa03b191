"""`profile_script`: run the script's ranks, collect their measurements, and build the report."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from ddp_tutorial.errors import UsageError
from ddp_tutorial.files import writable_folder
from ddp_tutorial.instrumenting.environment import torchrun_variables
from ddp_tutorial.instrumenting.invocation import Invocation, find_script, require_valid_timeout
from ddp_tutorial.launching.shell import free_port
from ddp_tutorial.profiling.job import ProfiledJob
from ddp_tutorial.profiling.peers import Peers
from ddp_tutorial.profiling.plan import DEFAULT_STEPS, DEFAULT_TIMEOUT, Plan, ProfileScratch
from ddp_tutorial.profiling.report import Report
from ddp_tutorial.profiling.timings import Timings
from ddp_tutorial.world import LOOPBACK_INTERFACE

MAX_LOCAL_RANKS = 64
MAX_STEPS = 10_000


def profile_script(
    script: str | os.PathLike[str],
    args: Sequence[object] = (),
    *,
    nproc_per_node: int | None = None,
    steps: int = DEFAULT_STEPS,
    trace: str | os.PathLike[str] | None = None,
    module: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> Report:
    """Time some steps of an unchanged training script on this machine, and say why they are slow.

    The script runs as one rank per GPU, or as two ranks if there is no GPU. This executes its code
    and is not a sandbox. The result is a dict with the keys `findings` and `table`. Printing it
    shows a readable report, and a notebook draws it as stacked bars. `trace` is a folder that gets
    a trace for each rank. If the script fails, this raises UsageError with its traceback.
    """
    if nproc_per_node is None:
        nproc_per_node = torch.cuda.device_count() or 2
    require_count("--nproc-per-node", nproc_per_node, MAX_LOCAL_RANKS)
    invocation = find_script(script, args, module)
    plan = make_plan(invocation, nproc_per_node, steps, timeout, wants_trace=trace is not None)
    trace_folder = prepare_trace_folder(trace)

    defaults: dict[str, object] = {"GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE}
    if nproc_per_node > 1:
        defaults["OMP_NUM_THREADS"] = 1  # As torchrun does.
    defaults = {name: os.environ.get(name, value) for name, value in defaults.items()}
    is_single_threaded = str(defaults.get("OMP_NUM_THREADS", os.getenv("OMP_NUM_THREADS"))) == "1"
    port = free_port()
    with scratch_folder(plan, Path(tempfile.mkdtemp(prefix="ddp-profile-"))) as scratch:
        job = ProfiledJob(plan, scratch)
        with job.supervising():
            for rank in range(nproc_per_node):
                variables = defaults | torchrun_variables(rank, 1, nproc_per_node, port)
                job.start_rank(rank, variables, warm=is_single_threaded)
            job.wait_for(job.has_all_measurements)
        measurements = job.measurements()
        for measurement in measurements:
            keep_trace(scratch, measurement.rank, trace_folder)
    return Report(plan, Timings(measurements), trace_folder)


def profile_own_rank(
    peers: Peers, invocation: Invocation, steps: int, timeout: float, trace: Path | None
) -> Report | None:
    """Run this torchrun worker's rank of the script. Rank 0 returns the whole job's report."""
    plan = make_plan(invocation, peers.world_size, steps, timeout, wants_trace=trace is not None)
    trace_folder = prepare_trace_folder(trace)
    folder = Path(tempfile.gettempdir(), f"ddp-profile-{peers.job_id}")
    folder.mkdir(mode=0o700, exist_ok=True)
    with scratch_folder(plan, folder) as scratch:
        job = ProfiledJob(plan, scratch)
        own_measurement = scratch.measurement(peers.rank)

        def has_measured() -> bool:
            peers.raise_if_failed()
            return own_measurement.exists()

        def have_all_measured() -> bool:
            peers.raise_if_failed()
            return peers.have_all_measured()

        try:
            # A failure is shared before the rank is killed, which makes its peers fail too.
            with job.supervising(), peers.failing_together():
                # The store is running already, so the script's rank 0 must not start another.
                job.start_rank(peers.rank, {"TORCHELASTIC_USE_AGENT_STORE": True}, warm=False)
                job.wait_for(has_measured)
                keep_trace(scratch, peers.rank, trace_folder)
                peers.share_measurement(own_measurement.read_bytes())
                job.wait_for(have_all_measured, may_end=True)
        finally:
            peers.wait_for_all("stopped")  # The node's other ranks use the scratch folder too.
    return Report(plan, Timings(peers.measurements()), trace_folder) if peers.rank == 0 else None


def require_count(name: str, value: object, limit: int) -> None:
    if not (isinstance(value, int) and 1 <= value <= limit):
        raise UsageError(f"{name} is {value!r}. Give a whole number from 1 to {limit:,}.")


def make_plan(
    invocation: Invocation, world_size: int, steps: int, timeout: float, wants_trace: bool
) -> Plan:
    if sys.platform == "win32":
        raise UsageError("The profiler needs Linux or macOS. On Windows, run it in WSL.")
    require_count("--steps", steps, MAX_STEPS)
    require_valid_timeout(timeout)
    return Plan(
        **vars(invocation),
        world_size=world_size,
        steps=steps,
        timeout=timeout,
        wants_trace=wants_trace,
    )


@contextmanager
def scratch_folder(plan: Plan, folder: Path) -> Iterator[ProfileScratch]:
    try:
        scratch = ProfileScratch(folder.resolve())
        scratch.prepare(plan)
        yield scratch
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def prepare_trace_folder(trace: str | os.PathLike[str] | None) -> Path | None:
    if trace is None:
        return None
    folder = writable_folder(Path(trace).expanduser())
    if earlier := sorted(folder.glob("rank*.json")):
        raise UsageError(f"--trace would overwrite {earlier[0]}. Give it a new folder.")
    return folder


def keep_trace(scratch: ProfileScratch, rank: int, folder: Path | None) -> None:
    if folder and scratch.trace(rank).exists():
        shutil.move(scratch.trace(rank), folder / f"rank{rank}.json")
