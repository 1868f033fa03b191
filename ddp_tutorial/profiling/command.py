"""The command line of `ddp-tutorial profile`."""

import argparse
import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ddp_tutorial.errors import UsageError
from ddp_tutorial.files import writable_folder, write_text
from ddp_tutorial.instrumenting.invocation import add_script_arguments, find_script
from ddp_tutorial.instrumenting.wording import print_report
from ddp_tutorial.profiling.plan import DEFAULT_STEPS, DEFAULT_TIMEOUT

if TYPE_CHECKING:
    from ddp_tutorial.profiling.report import Report

TORCHRUN_VARIABLES = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}


def add_profile_arguments(parser: argparse.ArgumentParser) -> None:
    add_script_arguments(
        parser,
        "On several nodes, launch it with torchrun ... -m ddp_tutorial profile SCRIPT. "
        "The exit code is 0 with a report, and 2 without one.",
    )
    add = parser.add_argument
    ranks_help = "default: one rank per GPU, or 2 without a GPU"
    add("--nproc-per-node", "--nproc_per_node", metavar="N", type=int, help=ranks_help)
    steps_help = f"how many optimizer steps to measure after the warm-up (default: {DEFAULT_STEPS})"
    add("--steps", metavar="N", type=int, default=DEFAULT_STEPS, help=steps_help)
    add("--json", metavar="FILE", type=Path, help="also write the report to this file")
    add("--trace", metavar="FOLDER", type=Path, help="write a trace of each rank, for Perfetto")
    timeout_help = f"give up after this long without an optimizer step (default: {DEFAULT_TIMEOUT})"
    add("--timeout", metavar="SECONDS", type=float, default=DEFAULT_TIMEOUT, help=timeout_help)


def run_profile(args: argparse.Namespace) -> int:
    # Leave by way of the `finally` blocks, which remove the script's files and processes.
    previous_handlers = {
        number: signal.signal(number, lambda number, frame: sys.exit(128 + number))
        for number in signal.Signals
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        if os.environ.keys() >= TORCHRUN_VARIABLES:
            return profile_in_job(args)
        return profile_on_this_machine(args)
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def profile_on_this_machine(args: argparse.Namespace) -> int:
    require_report_file(args.json)
    find_script(args.script, args.script_args, args.module)  # Fail before the import of torch.
    from ddp_tutorial.profiling.profiler import profile_script

    report = profile_script(
        args.script,
        args.script_args,
        nproc_per_node=args.nproc_per_node,
        steps=args.steps,
        trace=args.trace,
        module=args.module,
        timeout=args.timeout,
    )
    show(report, args.json)
    return 0


def profile_in_job(args: argparse.Namespace) -> int:
    from ddp_tutorial.profiling.peers import Peers
    from ddp_tutorial.profiling.profiler import profile_own_rank

    peers = Peers()
    try:
        # The checks are in here too, because a file may be missing on only one node.
        with peers.failing_together():
            if args.nproc_per_node is not None:
                raise UsageError("torchrun starts the ranks. Give --nproc-per-node to it instead.")
            invocation = find_script(args.script, args.script_args, args.module)
            if peers.rank == 0:
                require_report_file(args.json)
            if report := profile_own_rank(peers, invocation, args.steps, args.timeout, args.trace):
                show(report, args.json)
        return 0
    except UsageError as error:
        summary, _, details = str(error).partition("\n")
        if peers.rank == 0:
            print(f"error: {error}", file=sys.stderr, flush=True)
        elif os.environ["LOCAL_RANK"] == "0":
            pointer = "\nThe first node's output has the details." if details else ""
            print(f"error: {summary}{pointer}", file=sys.stderr, flush=True)
        return 2
    finally:
        peers.announce("stopped")  # In case it failed before it started the script.
        peers.wait_for_all("printed")  # torchrun kills the other workers when the first one fails.


def require_report_file(path: Path | None) -> None:
    if path is None:
        return
    if (path.exists() and not path.is_file()) or not path.parent.is_dir():
        raise UsageError(f"Cannot write {path}. Give --json a file in a folder that exists.")
    writable_folder(path.parent)
    if path.exists() and path.stat().st_size and not is_earlier_report(path):
        raise UsageError(f"--json would overwrite {path}, which is not a profile. Name another.")


def is_earlier_report(path: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        return bool(json.loads(path.read_bytes()).keys() >= {"format", "findings", "table"})
    return False


def show(report: "Report", json_file: Path | None) -> None:
    if json_file:
        write_text(json_file, json.dumps(report, indent=2) + "\n")
    print_report(report)
