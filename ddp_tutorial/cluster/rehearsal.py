"""Tools for the lessons: write a job file, and run its launch command on this machine."""

import argparse
import base64
import io
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import yaml

from ddp_tutorial.cluster.command import add_job_arguments, job_file, parse_with_script_args
from ddp_tutorial.errors import UsageError


def write_job(arguments: str, path: Path) -> str:
    """Like `ddp-tutorial job ARGUMENTS > path`. Returns the file's text."""
    print(f"$ ddp-tutorial job {arguments} > {path.as_posix()}")
    parser = argparse.ArgumentParser(prog="ddp-tutorial job", allow_abbrev=False)
    add_job_arguments(parser)
    args = parse_with_script_args(parser, shlex.split(arguments))
    with redirect_stderr(io.StringIO()) as messages:
        text = job_file(args)
    for line in messages.getvalue().splitlines():
        # Jupyter shows standard error in red, which suits a warning but not a note.
        print(line, file=sys.stdout if line.startswith("note: ") else sys.stderr)
    path.write_text(text, encoding="utf-8", newline="\n")
    return text


def without_script(manifest: str) -> str:
    """Return the manifest without the ConfigMaps at its end."""
    return manifest.partition("\n---\napiVersion: v1\nkind: ConfigMap")[0]


def objects_in(manifest: str, kind: str) -> list[dict[str, Any]]:
    """Return the manifest's objects of one kind, such as "Service"."""
    return [item for item in yaml.safe_load_all(manifest) if item["kind"] == kind]


def containers_in(manifest: str) -> list[dict[str, Any]]:
    """Return every mapping in the manifest that has a `command`, in order, at any depth."""
    return parts_with("command", manifest)


def parts_with(key: str, manifest: str) -> list[dict[str, Any]]:
    def search(part: Any) -> Iterator[dict[str, Any]]:
        if isinstance(part, dict) and key in part:
            yield part
        elif isinstance(part, dict):
            yield from search(list(part.values()))
        elif isinstance(part, list):
            for child in part:
                yield from search(child)

    return list(search(list(yaml.safe_load_all(manifest))))


def unpack_files(manifest: str, folder: Path) -> Path:
    """Write the files that the pods would see under /files into `folder`, and return it."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = {item["key"]: item["path"] for item in parts_with("path", manifest) if "key" in item}
    for config_map in objects_in(manifest, "ConfigMap"):
        contents = {key: text.encode() for key, text in config_map.get("data", {}).items()}
        for key, text in config_map.get("binaryData", {}).items():
            contents[key] = base64.b64decode(text)
        for key, content in contents.items():
            path = folder / paths.get(key, Path(key).name)
            if not path.resolve().is_relative_to(folder.resolve()):
                raise UsageError(f"Kubernetes would reject the path {paths[key]!r}.")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    return folder


def container_command(
    container: dict[str, Any], injected: dict[str, Any], replace: dict[str, Any]
) -> str:
    """Build the command line that the kubelet would run for a container, with its variables.

    `injected` holds the variables that a controller would add. `replace` maps text that has a
    meaning only in the cluster, such as /files or a DNS name, to its local equivalent.
    """
    variables: dict[str, str] = {}

    def fill_in(reference: re.Match) -> str:
        if reference[0] == "$$":
            return "$"
        return variables.get(reference["name"], reference[0])  # Unknown names are kept.

    def expand(text: str) -> str:
        for old, new in replace.items():
            text = text.replace(old, str(new))
        return re.sub(r"\$\$|\$\((?P<name>\w+)\)", fill_in, text)

    for entry in container.get("env", []):
        if "valueFrom" not in entry:  # A Secret's value is not in the manifest; use `injected`.
            variables[entry["name"]] = expand(entry["value"])
    variables |= {name: str(value) for name, value in injected.items()}
    words = [expand(word) for word in container["command"]]
    assignments = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    return " ".join([*assignments, shlex.join(words)])
