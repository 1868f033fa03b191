"""Copy the course out of the package into a folder that a learner can work in."""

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
    """Add the course files that are missing from `folder`. Existing files are never changed."""
    added = 0
    try:
        for relative, contents in course_files().items():
            target = folder / relative
            if target.exists() or target.is_symlink():
                if not target.is_file() or target.read_bytes() != contents:
                    advice = "To get the original, move it away and run init again."
                    print(f"Kept your {relative}. {advice}")
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            # The next init would mistake a half-written file for the learner's edit, and keep it.
            with atomic_write(target) as file:
                file.write(contents)
            added += 1
    except OSError as error:
        raise UsageError(
            f"Cannot write in {folder}: {error.strerror}. Choose another folder."
        ) from None
    print(f"Added {added} files to {folder}. There, run `jupyter lab notebooks/00_setup.ipynb`.")
