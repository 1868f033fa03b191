"""The files that a job's ConfigMap delivers to its pods, where they are mounted under /files."""

import base64
import json
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ddp_tutorial.cluster.credentials import credential_in, is_named_like_a_credential
from ddp_tutorial.cluster.description import Description
from ddp_tutorial.cluster.helper_zip import is_in_helper
from ddp_tutorial.cluster.messages import note, warn
from ddp_tutorial.cluster.program import (
    PARSE_ERRORS,
    Program,
    absolute_imports,
    parse_source,
    read_script,
)
from ddp_tutorial.cluster.settings import INVALID_CHARACTER
from ddp_tutorial.errors import UsageError

ANNOTATION_LIMIT = 262_144  # `kubectl apply` keeps a JSON copy of each object in an annotation.
MAX_JSON_BYTES = ANNOTATION_LIMIT - 2048  # The rest is for the ConfigMap's metadata.
MAX_FOLDER_ENTRIES = 1000
EXPORTED_SCRIPT_HEADER = re.compile(rb"^Exported from .*`ddp-tutorial export`", re.MULTILINE)
USE_A_SECRET = (
    "A ConfigMap is not secret. Run `kubectl create secret generic SECRET --from-file=KEY=FILE`, "
    "and pass --secret-env NAME=SECRET:KEY."
)


class PodFile(NamedTuple):
    source: Path  # On this machine.
    pod_path: str  # Relative to /files.
    key: str  # In the ConfigMap, whose keys cannot contain a slash.
    content: bytes


def as_key(text: str) -> str:
    return re.sub(r"[^-\w.]", "_", text, flags=re.ASCII).lstrip(".")[-200:]


def script_name(program: Program) -> str:
    return as_key(Path(program.target).name)


def absolute(path: Path) -> Path:
    # Do not resolve symbolic links: Python imports a link by its own name.
    return Path(os.path.abspath(path))


def destination(path: Path, program: Program) -> Path:
    """Choose where a `--file` goes, relative to /files.

    A path inside the script's folder keeps its relative path. Any other goes next to the script.
    """
    if not path.is_relative_to(absolute(program.folder)):
        return Path(path.name)
    relative = path.relative_to(absolute(program.folder))
    imported = {name.partition(".")[0] for name in program.imports}
    if path.stem in imported and relative.parts and relative.parts[0] not in imported:
        return Path(path.name)  # For example src/project, when the script says `import project`.
    return relative


def files_under(top: Path) -> Iterator[Path]:
    """Yield a file itself, or the files of a folder apart from hidden ones and bytecode."""
    queue = [top]
    hidden = []
    for _ in range(MAX_FOLDER_ENTRIES):
        if not queue:
            break
        path = queue.pop(0)
        if path.is_dir():
            for child in sorted(path.iterdir()):
                if child.name.startswith("."):  # .git is large, and .env may hold passwords.
                    hidden.append(child.name)
                elif child.name != "__pycache__":
                    queue.append(child)
        elif path.is_file():
            yield path
        else:
            raise UsageError(f"{os.path.relpath(path)} is not a file or a folder. Check --file.")
    if queue:
        raise UsageError(f"{top} has over {MAX_FOLDER_ENTRIES} entries. Build it into an image.")
    if hidden:
        note(f"hidden files are left out unless --file names them: {', '.join(hidden[:5])}")


def json_size(content: bytes) -> int:
    if not is_text(content):
        return len(base64.b64encode(content))
    text = content.decode()
    escaped = len(re.findall("[<>&]", text))  # Go's JSON writes each of these as six bytes.
    return len(json.dumps(text, ensure_ascii=False).encode()) + 5 * escaped


def is_text(content: bytes) -> bool:
    return not INVALID_CHARACTER.search(content.decode(errors="surrogateescape"))


def is_safe_to_send(path: Path, content: bytes, is_named: bool) -> bool:
    """Leave out a folder's credentials. Refuse one in code, or in a file that the user named."""
    shown = os.path.relpath(path)
    if credential := credential_in(path, content):
        if is_named or path.suffix == ".py":  # The job could not run without this file.
            raise UsageError(f"{shown} has {credential}. {USE_A_SECRET}")
        warn(f"{shown} is left out, because it has {credential}. {USE_A_SECRET}")
        return False
    if not is_named_like_a_credential(path):
        return True
    if is_named:
        warn(f"{shown} is sent, although it is named like a credential. {USE_A_SECRET}")
    else:
        warn(
            f"{shown} is left out, because it is named like a credential. {USE_A_SECRET} "
            f"If it holds none, add --file {shown}"
        )
    return is_named


def read_user_files(job: Description) -> Iterator[tuple[Path, str, bytes]]:
    """Yield the local path, the pod path and the content of the script and of each `--file`."""
    program = job.program
    script = None
    if program.is_local_script:
        script = absolute(Path(program.target))
        content = read_script(script).encode()
        if is_safe_to_send(script, content, is_named=True):
            yield script, script_name(program), content
    named = [absolute(Path(os.path.expanduser(entry))) for entry in job.file if entry]
    for top in named:
        top_in_pod = destination(top, program)
        for path in files_under(top):
            if path != script:
                with path.open("rb") as file:
                    content = file.read(MAX_JSON_BYTES + 1)  # Enough to see that it is too large.
                if is_safe_to_send(path, content, is_named=path in named):
                    yield path, (top_in_pod / path.relative_to(top)).as_posix(), content


def collect_files(job: Description) -> list[PodFile]:
    """Gather the script and each `--file`, and check that they fit in one ConfigMap."""
    files: list[PodFile] = []
    size = 0
    try:
        for source, pod_path, content in read_user_files(job):
            if any(file.pod_path == pod_path and file.source == source for file in files):
                continue
            check_pod_path(source, pod_path, files)
            key = as_key(pod_path)
            while not key or any(key == file.key for file in files):
                key = f"_{key}"
            files.append(PodFile(source, pod_path, key, content))
            size += len(key) + 4 + json_size(content)
            if size > MAX_JSON_BYTES:
                raise too_large_error(files)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return files


@cache
def imports_of(source: bytes) -> set[str]:
    try:
        return absolute_imports(parse_source(source))
    except PARSE_ERRORS:  # The job may never import this file.
        return set()


def all_imports(job: Description, files: list[PodFile]) -> set[str]:
    """The dotted names that the program and the Python files in the ConfigMap import."""
    names = set(job.program.imports)
    for file in files:
        if file.pod_path.endswith(".py"):
            names |= imports_of(file.content)
    return names


def package_imports(job: Description, files: list[PodFile]) -> set[str]:
    """The names imported from ddp_tutorial, unless the user sends their own copy of it."""
    if any(file.pod_path.startswith(("ddp_tutorial/", "ddp_tutorial.zip")) for file in files):
        return set()
    return {name for name in all_imports(job, files) if name.partition(".")[0] == "ddp_tutorial"}


def has_own_image(job: Description) -> bool:
    """Every version of the official image has the stock image's packages, and lacks this one."""
    is_official = not job.image or job.image.removeprefix("docker.io/").startswith(
        "pytorch/pytorch:"
    )
    return bool(job.runtime) or not is_official


def needs_helper(job: Description, files: list[PodFile]) -> bool:
    """The zip file hides an installed ddp_tutorial, so send it only where it is enough.

    A user's own script in their own image uses that image's copy, which has the sample images.
    """
    if job.program.in_image or not files:
        return False
    if has_own_image(job) and not EXPORTED_SCRIPT_HEADER.search(files[0].content):
        return False
    names = package_imports(job, files)
    return bool(names) and all(map(is_in_helper, names))


def check_pod_path(source: Path, pod_path: str, files: list[PodFile]) -> None:
    if INVALID_CHARACTER.search(pod_path) or pod_path.startswith(".."):
        raise UsageError(f"Kubernetes would reject the name {pod_path!a}. Rename that file.")
    # Compare strings, because pathlib takes ten seconds for every pair of a thousand files.
    new = f"{pod_path}/"
    for other in files:
        old = f"{other.pod_path}/"
        if new.startswith(old) or old.startswith(new):
            raise UsageError(
                f"{other.source} and {source} would both be /files/{pod_path}. Rename one."
            )


def too_large_error(files: list[PodFile]) -> UsageError:
    largest = max(files, key=lambda file: len(file.content))
    return UsageError(
        "The job's files are too large for `kubectl apply`, whose limit is 254 KiB as JSON. "
        f"The largest is {largest.pod_path}. Build code into an image, and put data on a volume."
    )


def report_differences(job: Description, files: list[PodFile]) -> None:
    """Tell the user where the pods will see other files than this machine does."""
    pod_paths = {file.source: file.pod_path for file in files}
    if not job.program.in_image:
        folder = job.program.folder
        missing = [path for path in job.program.local_code if absolute(path) not in pod_paths]
        top_level_names = [Path(os.path.relpath(path, folder)).parts[0] for path in missing]
        for name in dict.fromkeys(top_level_names):
            top = folder / name
            warn(f"the job imports {top}, but the pods will not get all of it. Add --file {top}")
    for argument in job.args:
        value = argument.rpartition("=")[2]
        if value and (pod_path := pod_paths.get(absolute(Path(value)))):
            warn(f"the pods see {value} as /files/{pod_path}. Give the script that path.")


def config_map_data(files: list[PodFile]) -> tuple[dict[str, str], dict[str, str]]:
    """Return the ConfigMap's `data` and its `binaryData`."""
    texts = {}
    binaries = {}
    for file in files:
        if is_text(file.content):
            texts[file.key] = file.content.decode()
        else:
            binaries[file.key] = base64.b64encode(file.content).decode()
    return texts, binaries


def volume_items(files: list[PodFile]) -> list[dict[str, Any]]:
    """Map each ConfigMap key to its path. A single file named like its key needs no mapping."""
    if len(files) == 1 and files[0].key == files[0].pod_path:
        return []
    items = []
    for file in files:
        is_executable = file.content.startswith(b"#!") and os.access(file.source, os.X_OK)
        mode = 0o755 if is_executable else None
        items.append({"key": file.key, "path": file.pod_path, "mode": mode})
    return items
