"""The files that travel to the pods, where each lands under /files, and their ConfigMap."""

import base64
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ddp_tutorial.cluster.description import Description
from ddp_tutorial.cluster.program import Program, read_script
from ddp_tutorial.cluster.remarks import note, warn
from ddp_tutorial.cluster.settings import UNWRITABLE
from ddp_tutorial.errors import UsageError

ANNOTATION_LIMIT = 262_144  # `kubectl apply` keeps a JSON copy of each object in an annotation.
ROOM = ANNOTATION_LIMIT - 2048
MOST_ENTRIES = 1000


class Packed(NamedTuple):
    origin: Path
    place: str  # Under /files.
    key: str  # In the ConfigMap, whose keys cannot hold a /.
    content: bytes


def as_key(text: str) -> str:
    return re.sub(r"[^-\w.]", "_", text, flags=re.ASCII).lstrip(".")[-200:]


def script_name(program: Program) -> str:
    return as_key(Path(program.target).name)


def absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # A link keeps its own name: that is what is imported.


def landing_place(path: Path, program: Program) -> Path:
    """A path in the script's folder keeps its place there. Any other lands beside the script."""
    if not path.is_relative_to(absolute(program.folder)):
        return Path(path.name)
    place = path.relative_to(absolute(program.folder))
    imported = program.imported_names
    if path.stem in imported and place.parts and place.parts[0] not in imported:
        return Path(path.name)  # Such as src/project, for `import project`.
    return place


def files_under(top: Path) -> Iterator[Path]:
    waiting, hidden = [top], []
    for _ in range(MOST_ENTRIES):
        if not waiting:
            break
        path = waiting.pop(0)
        if path.is_dir():
            for child in sorted(path.iterdir()):
                if child.name.startswith("."):  # Such as .git, and .env with its passwords.
                    hidden.append(child.name)
                elif child.name != "__pycache__":
                    waiting.append(child)
        elif path.is_file():
            yield path
        else:
            raise UsageError(f"{os.path.relpath(path)} is no file or folder. Check --file.")
    if waiting:
        raise UsageError(f"{top} has over {MOST_ENTRIES} entries. Build it into an image.")
    if hidden:
        note(f"hidden files stay behind unless named by --file: {', '.join(hidden[:5])}")


def json_size(content: bytes) -> int:
    if not is_text(content):
        return len(base64.b64encode(content))
    text = content.decode()
    escaped = len(re.findall("[<>&]", text))  # Go's JSON writes each of these as six bytes.
    return len(json.dumps(text, ensure_ascii=False).encode()) + 5 * escaped


def is_text(content: bytes) -> bool:
    return not UNWRITABLE.search(content.decode(errors="surrogateescape"))


def contents(job: Description) -> Iterator[tuple[Path, str, bytes]]:
    """Each file's origin, its place under /files, and its bytes."""
    program, script = job.program, None
    if program.is_local_script:
        script = absolute(Path(program.target))
        yield script, script_name(program), read_script(script).encode()
    for entry in filter(None, job.file):
        top = absolute(Path(os.path.expanduser(entry)))
        landing = landing_place(top, program)
        for path in files_under(top):
            if path != script:
                with path.open("rb") as file:
                    content = file.read(ROOM + 1)
                yield path, (landing / path.relative_to(top)).as_posix(), content


def pack(job: Description) -> list[Packed]:
    packed: dict[str, Packed] = {}
    size = 0
    try:
        for origin, place, content in contents(job):
            if place in packed and packed[place].origin == origin:
                continue
            check_place(origin, place, packed)
            key = as_key(place)
            while not key or any(key == other.key for other in packed.values()):
                key = f"_{key}"
            packed[place] = Packed(origin, place, key, content)
            size += len(key) + 4 + json_size(content)
            if size > ROOM:
                raise UsageError(too_large(list(packed.values())))
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return list(packed.values())


def check_place(origin: Path, place: str, packed: dict[str, Packed]) -> None:
    if UNWRITABLE.search(place) or place.startswith(".."):
        raise UsageError(f"Kubernetes would refuse the name {place!a}. Rename that file.")
    # Compared as text: on every pair of a thousand files, pathlib takes ten seconds.
    new = f"{place}/"
    for other in packed.values():
        old = f"{other.place}/"
        if new.startswith(old) or old.startswith(new):
            raise UsageError(
                f"{other.origin} and {origin} would both be /files/{place}. Rename one."
            )


def too_large(files: list[Packed]) -> str:
    largest = max(files, key=lambda file: len(file.content)).place
    subject = largest if len(files) == 1 else f"With {largest}, what travels"
    return (
        f"{subject} is too large for `kubectl apply`, whose limit is 254 KiB as JSON. "
        "Build code into an image, and put data on a volume."
    )


def remark_on(job: Description, files: list[Packed]) -> None:
    """Say what the pods will see otherwise than this machine does."""
    places = {file.origin: file.place for file in files}
    if not job.program.in_image:
        folder = job.program.folder
        missing = [path for path in job.program.local_code if absolute(path) not in places]
        tops = dict.fromkeys(folder / Path(os.path.relpath(p, folder)).parts[0] for p in missing)
        for top in tops:
            warn(f"the job imports {top}, which will not travel whole. Add --file {top}")
    for argument in job.args:
        typed = argument.rpartition("=")[2]
        if typed and (place := places.get(absolute(Path(typed)))):
            warn(f"the pods see {typed} as /files/{place}. Give the script that path.")


def config_map_data(files: list[Packed]) -> tuple[dict[str, str], dict[str, str]]:
    """The ConfigMap's `data` and its `binaryData`."""
    texts, binaries = {}, {}
    for file in files:
        if is_text(file.content):
            texts[file.key] = file.content.decode()
        else:
            binaries[file.key] = base64.b64encode(file.content).decode()
    return texts, binaries


def volume_items(files: list[Packed]) -> list[dict[str, Any]]:
    """Which key becomes which path. A script that travels alone needs no such list."""
    items = []
    for file in files:
        is_program = file.content.startswith(b"#!") and os.access(file.origin, os.X_OK)
        items.append({"key": file.key, "path": file.place, "mode": 0o755 if is_program else None})
    return [] if len(files) == 1 and files[0].key == files[0].place else items
