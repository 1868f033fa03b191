"""Skips the shell commands and programs that could change the user's files.

Another program does not see the overlay. Where Landlock confines it, it is skipped only if it is
known to write, so that the script does not crash. Elsewhere, it runs only if it is known not to.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

from ddp_tutorial.instrumenting.environment import SITECUSTOMIZE_FOLDER
from ddp_tutorial.instrumenting.overlay import SHARED_MEMORY, Overlay
from ddp_tutorial.instrumenting.patching import Function, intercept
from ddp_tutorial.instrumenting.scratch import SCRATCH_VARIABLE, Scratch

WRITING_PROGRAMS = "rm|rmdir|mv|cp|ln|mkdir|touch|tee|rsync|scp|sbatch|scancel|aws|gsutil|rclone"
WRITING_COMMAND = re.compile(
    rf"(^|[;&|(]|\bxargs|-exec|sh -c)[\s']*(\S*/)?({WRITING_PROGRAMS})\s|\s-delete\b"
)
REDIRECTION = re.compile(r">(?![>&]|\s*/dev/(?!shm/))")
READ_ONLY_COMMAND = re.compile(
    r"(basename|cat|cd|cut|df|dirname|du|echo|false|free|getconf|grep|head|hostname|id|ls|lscpu"
    r"|md5sum|nproc|printenv|printf|ps|pwd|sha256sum|sleep|tail|tr|true|uname|wc|which|whoami"
    r"|zcat|bzcat|xzcat|ffprobe|squeue|sinfo|scontrol show|ldconfig -p|file -b)( .*)?"
    r"|git (rev-parse|rev-list|log|show|status|ls-files|describe)( (?!--output|--dirty)\S+)*"
    r"|nvidia-smi( (?!-f|--filename)\S+)*"
    r"|curl( -[fsSL]+| --(connect-timeout|retry|retry-delay) \d+| https?://\S+)+"
    r"|\S+ --version"
)
SHELL_OPERATORS = "();|&"
HARMLESS_REDIRECTION = re.compile(r"\d?>\s*/dev/(null|stdout|stderr)\b|\d?>&\d\b")
VARIABLE_ASSIGNMENT = re.compile(r"(?!PYTHON|PATH=)\w+=")
# These options stop Python from loading the sitecustomize module that installs the overlay.
ISOLATING_OPTION = re.compile(r"-[A-Za-z]*[EIS][A-Za-z]*")
COMPILER_MODULES = ("torch._inductor.", "triton.")
MAX_SCRIPT_BYTES = 2**16
NO_OP = ["/bin/sh", "-c", "true"]

Environment = Mapping[Any, Any]


def is_known_to_write(words: list[str]) -> bool:
    if script := shell_script(words):
        return bool(WRITING_COMMAND.search(script) or REDIRECTION.search(script))
    return bool(WRITING_COMMAND.search(shlex.join(words)))


def is_known_to_be_safe(words: list[str], environment: Environment) -> bool:
    if script := shell_script(words):
        commands = split_commands(script)
        return bool(commands) and all(is_known_to_be_safe(each, environment) for each in commands)
    while words and VARIABLE_ASSIGNMENT.match(words[0]):
        words = words[1:]
    if not words or is_instrumented_python(words, environment):
        return True
    return bool(READ_ONLY_COMMAND.fullmatch(" ".join([os.path.basename(words[0]), *words[1:]])))


def shell_script(words: list[str]) -> str:
    is_shell = len(words) > 2 and os.path.basename(words[0]) in ("sh", "bash", "zsh")
    return words[2] if is_shell and words[1] == "-c" else ""


def split_commands(script: str) -> list[list[str]]:
    """Return the words of each simple command, or nothing if the script is more than a list."""
    script = HARMLESS_REDIRECTION.sub("", script)
    if re.search(r"[`>\n]|\$\(", script.strip()):
        return []
    lexer = shlex.shlex(script, posix=True, punctuation_chars=SHELL_OPERATORS)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        groups = groupby(lexer, key=lambda word: bool(word.strip(SHELL_OPERATORS)))
        return [list(words) for is_command, words in groups if is_command]
    except ValueError:  # A quote is not closed.
        return []


def find_program(name: str, environment: Environment) -> str:
    return shutil.which(name, path=os.pathsep.join(os.get_exec_path(environment))) or ""


def is_instrumented_python(words: list[str], environment: Environment) -> bool:
    """Whether this starts our own Python in a way that installs the overlay."""
    folder, name = os.path.split(find_program(words[0], environment))
    options = takewhile(lambda word: word.startswith("-"), words[1:])
    return (
        folder == os.path.dirname(sys.executable)
        and bool(re.fullmatch(r"python[\d.]*|torchrun", name))
        and SCRATCH_VARIABLE in environment
        and str(SITECUSTOMIZE_FOLDER) in environment.get("PYTHONPATH", "")
        and not any(map(ISOLATING_OPTION.fullmatch, options))
    )


def may_reach_shared_memory(words: list[str], folder: str) -> bool:
    """Landlock has to leave /dev/shm writable, because torch keeps its shared memory there."""
    paths = [os.path.join(folder, part) for part in re.split(r"[\s='\"]+", " ".join(words))]
    return any(map(mentions_shared_memory, (folder, *paths)))


def mentions_shared_memory(path: str) -> bool:
    """Look at the path and, because it may be a shell script, at the start of the file."""
    if SHARED_MEMORY in os.path.realpath(path):
        return True
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return SHARED_MEMORY.encode() in file.read(MAX_SCRIPT_BYTES)


def is_called_by_compiler() -> bool:
    """torch.compile starts compilers, which write only to its cache in the scratch folder."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith(COMPILER_MODULES) for name in modules)


class ProgramGuard:
    def __init__(self, scratch: Scratch, overlay: Overlay, on_skip: Callable[[], None]) -> None:
        self.scratch, self.overlay, self.on_skip = scratch, overlay, on_skip
        intercept(os, "system")(self.system)
        intercept(subprocess.Popen, "__init__")(self.popen)
        # All the other exec and spawn functions call one of these.
        for name in ("execv", "execve", "posix_spawn", "posix_spawnp"):
            intercept(os, name)(self.execute)

    def skips(self, args: Any, environment: Environment | None = None, folder: Any = None) -> bool:
        if is_called_by_compiler():
            return False
        words = list(map(os.fsdecode, args))
        with self.overlay.bypassed():
            is_confined = self.scratch.landlock_marker.exists()
            is_confined &= not may_reach_shared_memory(words, os.fsdecode(folder or "."))
            environment = os.environ if environment is None else environment
            # A script may rely on the error that a missing program raises.
            is_missing = os.sep not in words[0] and not find_program(words[0], environment)
            if is_known_to_be_safe(words, environment):
                return False
            if (is_confined or is_missing) and not is_known_to_write(words):
                return False
            Path(self.overlay.command_was_skipped).touch()
        self.on_skip()
        return True

    def system(self, original: Function, command: Any) -> Any:
        return 0 if self.skips(["/bin/sh", "-c", command]) else original(command)

    def popen(self, original: Function, process: Any, args: Any, *more: Any, **kwargs: Any) -> None:
        words = [args] if isinstance(args, str | bytes | os.PathLike) else list(args)
        if kwargs.get("shell"):
            command = ["/bin/sh", "-c", *words]
        else:
            command = [kwargs.get("executable") or words[0], *words[1:]]
        if self.skips(command, kwargs.get("env"), kwargs.get("cwd")):
            args = NO_OP
            kwargs |= {"executable": None, "shell": False, "cwd": None}
        elif not isinstance(args, str | bytes | os.PathLike):
            args = words  # It may have been an iterator.
        original(process, args, *more, **kwargs)

    def execute(self, original: Function, path: Any, argv: Any, *more: Any, **kwargs: Any) -> Any:
        # execvp tries each folder of PATH in turn, and expects an error for the wrong ones.
        is_missing = os.sep in os.fsdecode(path) and not os.path.exists(path)
        if not is_missing and self.skips([path, *argv[1:]], more[0] if more else kwargs.get("env")):
            path, argv = NO_OP[0], NO_OP
        return original(path, argv, *more, **kwargs)
