"""Starts a checked rank after deleting from torch the "module:name" in the script's arguments."""

import importlib

from ddp_tutorial.checking.plan import ScratchDir


def run_rank(folder, process_index):
    module, _, name = ScratchDir(folder).plan().args[0].partition(":")
    delattr(importlib.import_module(module), name)
    importlib.import_module("ddp_tutorial.checking.recording.rank").run_rank(folder, process_index)
