"""The `ddp-tutorial export` command, which writes scripts and templates from saved notebooks."""

import argparse
import sys
from pathlib import Path

from ddp_tutorial.course.export import export_cells, is_up_to_date, script, write_script
from ddp_tutorial.course.lessons import all_lessons, find_lesson, own_course
from ddp_tutorial.course.templates import templates_in
from ddp_tutorial.errors import UsageError


def export_scripts(args: argparse.Namespace) -> bool:
    """Write the files that are out of date. With --check, return whether there are none."""
    if args.output and len(args.lessons) != 1:
        raise UsageError("-o names one file. Give exactly one lesson with it.")
    if args.output and args.output.suffix == ".ipynb":
        raise UsageError(f"{args.output} is a notebook's name. Give -o a name that ends in .py.")
    texts: dict[Path, str] = {}
    origins: dict[Path, Path] = {}
    lessons = [find_lesson(name) for name in args.lessons] if args.lessons else all_lessons()
    for lesson in lessons:
        for path, text in files_to_export(lesson, args).items():
            if path in texts and texts[path] != text:
                raise UsageError(
                    f"{origins[path].name} and {lesson.name} build different versions of "
                    f"{path.name}. Name the one to export."
                )
            texts[path] = text
            origins[path] = lesson
    stale = [path for path, text in texts.items() if not is_up_to_date(path, text)]
    for path in stale:
        if args.check:
            print(f"{path} is out of date. Run `ddp-tutorial export`.", file=sys.stderr)
        else:
            write_script(path, texts[path])
            print(f"Wrote {path} from {origins[path].name}, as it was last saved")
    if not stale:
        notebooks = ", ".join(dict.fromkeys(lesson.name for lesson in origins.values()))
        count = "1 script" if len(texts) == 1 else f"{len(texts)} scripts"
        print(f"Up to date: {count}, from {notebooks} as last saved.")
    return not (args.check and stale)


def files_to_export(lesson: Path, args: argparse.Namespace) -> dict[Path, str]:
    """The text of each file that the command asks for from this lesson, by its destination."""
    scripts = (own_course() or Path.cwd()) / "scripts"
    files = {}
    if args.template or not args.output:
        for name, text in templates_in(lesson).items():
            files[args.output or scripts / "templates" / name] = text

    # It is an error if a lesson that the user named has nothing to export.
    needs_a_file = bool(args.lessons) and not files
    if args.template:
        if needs_a_file:
            raise UsageError(
                f"{lesson.name} builds no template. Lessons 01, 04, 06, 07, 15 and 17 do."
            )
    elif export_cells(lesson) or needs_a_file:
        files[args.output or scripts / f"{lesson.stem}.py"] = script(lesson)
    return files
