"""Making sure that what a Kubernetes job saves outlives its pods."""

import posixpath
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from ddp_tutorial.cluster.description import Description
from ddp_tutorial.errors import UsageError

OUTPUT_FLAG = re.compile(r"--(out|output|(out|output|save)[-_]?(dir|folder|path))")


def output_paths(args: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each of the script's flags that says where to save, with its value."""
    for argument, following in zip(args, [*args[1:], ""]):
        flag, equals, value = argument.partition("=")
        if OUTPUT_FLAG.fullmatch(flag):
            yield flag, value if equals else following


def check_volume(job: Description) -> None:
    """Refuse a job that would lose its results.

    Any library may save a file, so a script's source cannot show that it saves nothing.
    """
    if not job.volume:
        is_doctor = job.program.target == "ddp_tutorial" and job.args[:1] == ["doctor"]
        if job.no_volume or is_doctor:
            return
        raise UsageError(
            "The job has no volume, so whatever it saves would be deleted with its pods. Add "
            "--volume NAME (`kubectl get pvc` lists the names), or --no-volume if there is "
            "nothing to keep."
        )
    program = job.program
    if program.in_image and not program.is_module and not program.target.startswith("/"):
        raise UsageError("The volume is the working directory, so give the script's full path.")
    if job.runtime:  # The user's own runtime may mount other storage.
        return
    folder = job.volume.folder
    for flag, path in output_paths(job.args):
        in_pod = PurePosixPath(posixpath.normpath(posixpath.join(folder, path)))
        if not in_pod.is_relative_to(folder) and path not in ("/dev/null", "/dev/stdout"):
            raise UsageError(
                f"The script's {flag} is outside the volume, so what it saves would be deleted "
                f"with its pods. Give a relative path, or one under {folder}."
            )


def write_check(job: Description) -> list[str]:
    """Shell lines that stop a pod at its start, not at its first save, if it cannot write.

    Kubernetes does not apply fsGroup to most ReadWriteMany volumes, so it may well be unable to.
    """
    if not job.volume:
        return []
    folder = job.volume.folder
    # On a shared volume, the user may own only the subfolder that their arguments name.
    if any(output_paths(job.args)) or any(
        folder in text for text in [*job.args, *job.env.values()]
    ):
        return []
    return [
        "if [ ! -w . ]; then",
        f'  echo "User `id -u` cannot write to {folder}: `ls -ldn .`" >&2',
        '  echo "Pass --fs-group with a group that can, or ask for write access." >&2',
        "  exit 1",
        "fi",
    ]
