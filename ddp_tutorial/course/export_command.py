"""`ddp-tutorial export`: which files the saved lessons give, and writing those that changed."""

import argparse
import sys
from pathlib import Path

from ddp_tutorial.course.export import export_cells, script, write_script
from ddp_tutorial.course.lessons import all_lessons, find_lesson, own_course
from ddp_tutorial.course.templates import templates_in
from ddp_tutorial.errors import UsageError


def export_scripts(args: argparse.Namespace) -> bool:
    if args.output and len(args.lessons) != 1:
        raise UsageError("-o names one file. Give exactly one lesson with it.")
    if args.output and args.output.suffix == ".ipynb":
        raise UsageError(f"{args.output} is a notebook's name. Give the script one ending in .py.")
    texts: dict[Path, str] = {}
    origins: dict[Path, Path] = {}
    lessons = [find_lesson(name) for name in args.lessons] if args.lessons else all_lessons()
    for lesson in lessons:
        for path, text in files_from(lesson, args).items():
            if path in texts and texts[path] != text:
                raise UsageError(
                    f"{origins[path].name} and {lesson.name} differ, and both build {path.name}. "
                    "Name the one to export."
                )
            texts[path], origins[path] = text, lesson
    stale = [
        path
        for path, text in texts.items()
        if not path.is_file() or path.read_text(encoding="utf-8", errors="replace") != text
    ]
    for path in stale:
        if args.check:
            print(f"{path} is out of date. Run `ddp-tutorial export`.", file=sys.stderr)
        else:
            write_script(path, texts[path])
            print(f"Wrote {path} from {origins[path].name}, as it was last saved")
    if not stale:
        read = ", ".join(dict.fromkeys(lesson.name for lesson in origins.values()))
        count = "1 script" if len(texts) == 1 else f"{len(texts)} scripts"
        print(f"Up to date: {count}, from {read} as last saved.")
    return not (args.check and stale)


def files_from(lesson: Path, args: argparse.Namespace) -> dict[Path, str]:
    scripts = (own_course() or Path.cwd()) / "scripts"
    name = f"{lesson.stem}.py"
    everything = not (args.template or args.output)
    files = {}
    if args.template or everything:
        for template, text in templates_in(lesson).items():
            files[args.output or scripts / "templates" / template] = text
    if args.template:
        if args.lessons and not files:
            raise UsageError(f"{lesson.name} builds no template. Lessons 01, 04, 06 and 07 do.")
        return files
    if not export_cells(lesson) and (files or not args.lessons):
        return files
    files[args.output or scripts / name] = script(lesson)
    return files
