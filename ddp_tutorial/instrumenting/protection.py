"""Installs everything that keeps a script from changing the user's files."""

import sys
import tempfile
from collections.abc import Callable

from ddp_tutorial.instrumenting.compiled_io import CompiledIo
from ddp_tutorial.instrumenting.file_operations import FileOperations
from ddp_tutorial.instrumenting.imports import import_through_overlay
from ddp_tutorial.instrumenting.overlay import Overlay
from ddp_tutorial.instrumenting.patching import on_import
from ddp_tutorial.instrumenting.programs import ProgramGuard
from ddp_tutorial.instrumenting.scratch import Scratch
from ddp_tutorial.instrumenting.trackers import TRACKERS


def protect_files(scratch: Scratch, on_skipped_command: Callable[[], None]) -> FileOperations:
    sys.dont_write_bytecode = True
    tempfile.tempdir = None
    overlay = Overlay(scratch)
    file_operations = FileOperations(overlay)
    file_operations.install()
    import_through_overlay(overlay)
    ProgramGuard(scratch, overlay, on_skipped_command)
    CompiledIo(overlay).install()
    on_import(TRACKERS)
    return file_operations
