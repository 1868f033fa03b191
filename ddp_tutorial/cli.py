"""The `ddp-tutorial` command. Each subcommand imports what it needs, to keep start-up fast."""

import argparse
import os
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from ddp_tutorial.checking.command import add_check_arguments, run_check
from ddp_tutorial.cluster.command import add_job_arguments, job_file, parse_with_script_args
from ddp_tutorial.course.lessons import course_notebooks, find_lesson, own_course
from ddp_tutorial.errors import UsageError
from ddp_tutorial.profiling.command import add_profile_arguments, run_profile


def init(args: argparse.Namespace) -> bool:
    from ddp_tutorial.course.init import init_course

    init_course(args.folder.expanduser())
    return True


def run(args: argparse.Namespace) -> bool:
    from ddp_tutorial.course.run import default_jobs, run_lessons

    if args.jobs is not None and args.jobs < 1:
        raise UsageError(f"--jobs is {args.jobs}. Give 1 or more, or leave it out.")
    lessons = [find_lesson(name) for name in args.lessons] or course_notebooks()
    return run_lessons(lessons, (own_course() or Path.cwd()) / "build", args.jobs or default_jobs())


def export(args: argparse.Namespace) -> bool:
    from ddp_tutorial.course.export_command import export_scripts

    return export_scripts(args)


def shard(args: argparse.Namespace) -> bool:
    from ddp_tutorial import load_images, write_shards

    dataset = load_images(args.source, args.split)
    paths = write_shards(dataset, args.folder, args.samples_per_shard)
    print(f"Wrote {len(dataset)} samples in {len(paths)} shards, and their index, to {args.folder}")
    return True


def index(args: argparse.Namespace) -> bool:
    from ddp_tutorial.data.shards.index import index_shards

    shards, path = index_shards(args.shards, args.output)
    samples = sum(shard.samples for shard in shards)
    print(f"Counted {samples} samples in {len(shards)} shards: {path}")
    return True


def upgrade(args: argparse.Namespace) -> bool:
    from ddp_tutorial.upgrade.command import upgrade_run

    upgrade_run(args.folder.expanduser())
    return True


def job(args: argparse.Namespace) -> bool:
    sys.stdout.buffer.write(job_file(args).encode())  # Always UTF-8 with LF line endings.
    return True


def check(args: argparse.Namespace) -> bool:
    sys.exit(run_check(args))  # The checker has more exit codes than success and failure.


def profile(args: argparse.Namespace) -> bool:
    sys.exit(run_profile(args))


def doctor(args: argparse.Namespace) -> bool:
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        from ddp_tutorial.cluster.preflight import examine_job

        return examine_job()
    from ddp_tutorial.doctor import examine_machine

    return examine_machine()


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ddp-tutorial", description="A hands-on course on PyTorch DistributedDataParallel."
    )
    parser.add_argument("--version", action="version", version=version("ddp-tutorial"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(action: Callable[[argparse.Namespace], bool], text: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(
            action.__name__, help=text, description=text, allow_abbrev=False
        )
        subparser.set_defaults(action=action)
        return subparser

    add = command(init, "copy the course into a folder, keeping existing files").add_argument
    add("folder", metavar="DIR", type=Path)

    lesson_help = "a number such as 04, or a notebook's path; default: all lessons"
    add = command(run, "execute lessons, and write the book and the slides to build/").add_argument
    add("lessons", metavar="LESSON", nargs="*", help=lesson_help)
    add(
        "--jobs",
        metavar="N",
        type=int,
        help="how many lessons to run at once; default: one per core and per 3.3 GB of free memory",
    )

    add = command(export, "write the saved lessons' scripts and templates to scripts/").add_argument
    add("lessons", metavar="LESSON", nargs="*", help=lesson_help)
    add("--check", action="store_true", help="write nothing, and fail if a script is out of date")
    add("-o", "--output", metavar="FILE", type=Path, help="write this file instead")
    add("--template", action="store_true", help="only the template, which is plain PyTorch")

    add = command(shard, "pack a dataset into WebDataset shards, with an index").add_argument
    add("source", metavar="SOURCE", help="sample, synthetic, mnist, fashion-mnist or a folder")
    add("folder", metavar="DIR", type=Path)
    add("--split", choices=("train", "test"), default="train")
    add("--samples-per-shard", "--samples_per_shard", metavar="N", type=int, default=1000)

    indexing = command(index, "write an index of sample counts for existing shards")
    indexing.epilog = "To authenticate, set DDP_TUTORIAL_HEADERS='Authorization: Bearer TOKEN'."
    add = indexing.add_argument
    add("shards", metavar="SHARDS", nargs="+", help="files, folders, URLs or brace patterns")
    add("-o", "--output", metavar="FILE", type=Path, help="default: index.json beside the shards")

    add = command(upgrade, "convert an earlier template's run, and keep the originals").add_argument
    add("folder", metavar="RUN_FOLDER", type=Path, help="the run's --out")

    add_check_arguments(command(check, "run a DDP script on CPU ranks, and find silent bugs"))
    add_profile_arguments(command(profile, "time a DDP script's steps, and say why they are slow"))
    add_job_arguments(command(job, "print a job file for Slurm, Kubernetes or Kubeflow"))
    command(doctor, "diagnose this machine, or the whole job under torchrun, and suggest fixes")
    return parser


def parse_command(words: list[str]) -> argparse.Namespace:
    if words[:1] in (["job"], ["check"], ["profile"]):
        return parse_with_script_args(make_parser(), words)
    return make_parser().parse_args(words)


def main(argv: list[str] | None = None) -> None:
    args = parse_command(sys.argv[1:] if argv is None else argv)
    try:
        sys.exit(0 if args.action(args) else 1)
    except UsageError as error:
        sys.stderr.write(f"error: {error}\n")
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
