"""Pack this installation as a wheel, for readers of a book that knows no repository.

An installed package has no pyproject.toml, and the build may have no network to fetch a build
backend with. So this writes the format itself:
https://packaging.python.org/en/latest/specifications/binary-distribution-format/
"""

import base64
import csv
import hashlib
import io
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import ddp_tutorial

PACKAGE = Path(ddp_tutorial.__file__).parent
# A clone may hold anything else that its owner left there, and the book may be published.
PACKAGE_FILES = ("*.py", "*.css", "*.html", "*.js", "*.md", "data/sample/*")
WHEEL = "Wheel-Version: 1.0\nGenerator: ddp-tutorial\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def write_wheel(course_files: dict[str, bytes], folder: Path) -> Path:
    """Write a wheel of the package's code and of `course_files`, which `init` will copy."""
    installed = distribution("ddp-tutorial")
    name = f"ddp_tutorial-{installed.version}"
    files = package_files()
    files |= {f"ddp_tutorial/_course/{path}": content for path, content in course_files.items()}
    for path in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        files[f"{name}.dist-info/{path}"] = (installed.read_text(path) or "").encode()
    files[f"{name}.dist-info/WHEEL"] = WHEEL.encode()
    record_path = f"{name}.dist-info/RECORD"
    files[record_path] = record(files, record_path)
    wheel = folder / f"{name}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, content in files.items():
            entry = zipfile.ZipInfo(path)
            entry.external_attr = 0o100644 << 16  # A regular file that everyone may read.
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return wheel


def package_files() -> dict[str, bytes]:
    files = {}
    for path in sorted(PACKAGE.rglob("*")):
        rel_path = path.relative_to(PACKAGE.parent)
        is_skipped = any(part.startswith(".") or part == "_course" for part in rel_path.parts)
        if path.is_file() and not is_skipped and any(map(rel_path.match, PACKAGE_FILES)):
            files[rel_path.as_posix()] = path.read_bytes()
    return files


def record(files: dict[str, bytes], record_path: str) -> bytes:
    text = io.StringIO()
    rows = csv.writer(text, lineterminator="\n")
    for path, content in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
        rows.writerow([path, f"sha256={digest.decode()}", len(content)])
    rows.writerow([record_path, "", ""])
    return text.getvalue().encode()
