"""The command line of `ddp-tutorial check`."""

import argparse
import json
from pathlib import Path

from ddp_tutorial.checking.plan import DEFAULT_TIMEOUT, LAUNCHERS
from ddp_tutorial.errors import UsageError
from ddp_tutorial.files import write_text
from ddp_tutorial.instrumenting.invocation import add_script_arguments
from ddp_tutorial.instrumenting.wording import print_report


def add_check_arguments(parser: argparse.ArgumentParser) -> None:
    add_script_arguments(
        parser,
        "The exit code is 0 if no fault was found, 1 if one was, and 2 if the script could not be "
        "checked.",
    )
    add = parser.add_argument
    add("--nodes", "--nnodes", metavar="N", type=int, default=2, help="default: 2")
    add("--nproc-per-node", "--nproc_per_node", metavar="N", type=int, default=2, help="default: 2")
    launcher_help = (
        "use python if the script spawns its own processes (it is started on each node if one of "
        "its arguments contains ${node_rank}), or slurm if srun starts them (default: torchrun)"
    )
    add("--launcher", choices=LAUNCHERS, default="torchrun", help=launcher_help)
    resume_help = (
        "to test a script that does not resume by itself: the arguments that make it resume, which "
        "are added to its others for a second run"
    )
    add("--resume-args", metavar='"ARGS"', help=resume_help)
    add("--json", metavar="FILE", type=Path, help="also write the report to this file")
    timeout_help = (
        f"stop after this long, and report on what was recorded (default: {DEFAULT_TIMEOUT})"
    )
    add("--timeout", metavar="SECONDS", type=float, default=DEFAULT_TIMEOUT, help=timeout_help)


def run_check(args: argparse.Namespace) -> int:
    from ddp_tutorial.checking.checker import check_script

    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        raise UsageError(f"Cannot write {args.json}. Give --json a file in a folder that exists.")
    if args.json and args.json.suffix == ".py":
        raise UsageError(
            f"--json would overwrite {args.json}. Name a report file: --json report.json"
        )
    report = check_script(
        args.script,
        args.script_args,
        nodes=args.nodes,
        nproc_per_node=args.nproc_per_node,
        launcher=args.launcher,
        module=args.module,
        timeout=args.timeout,
        resume_args=args.resume_args,
    )
    if args.json:
        write_text(args.json, json.dumps(report, indent=2) + "\n")
    print_report(report)
    return report.exit_code
