"""Copying the course out of the package, for a learner to work in."""

from pathlib import Path

from ddp_tutorial.course.lessons import IGNORED_FOLDERS, IGNORED_SUFFIX, files_of, packaged_course
from ddp_tutorial.errors import UsageError
from ddp_tutorial.files import atomic_write

IGNORED = (*(f"{name}/" for name in IGNORED_FOLDERS), f"*{IGNORED_SUFFIX}")


def course_files() -> dict[Path, bytes]:
    course = packaged_course()
    files = {Path(".gitignore"): "".join(f"{pattern}\n" for pattern in IGNORED).encode()}
    return files | {path.relative_to(course): path.read_bytes() for path in files_of(course)}


def init_course(folder: Path) -> None:
    """Add the files that `folder` lacks. One that is there already is never touched."""
    added = 0
    try:
        for relative, contents in course_files().items():
            target = folder / relative
            if target.exists() or target.is_symlink():
                if not target.is_file() or target.read_bytes() != contents:
                    advice = "Move it away and run init again for the original."
                    print(f"Kept your {relative}. {advice}")
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(target) as file:  # Half a file would pass for the learner's edit.
                file.write(contents)
            added += 1
    except OSError as error:
        raise UsageError(f"Cannot write in {folder}: {error.strerror}. Choose another.") from None
    print(f"Added {added} files to {folder}. There, run `jupyter lab notebooks/00_setup.ipynb`.")
