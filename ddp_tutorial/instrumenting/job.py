"""Starts the processes of an instrumented script, and makes sure that none is left behind."""

import json
import os
import subprocess
import sys
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ddp_tutorial.instrumenting.scratch import Scratch
from ddp_tutorial.launching.processes import RankProcess, python_module
from ddp_tutorial.launching.reaper import JOB_ID_VAR
from ddp_tutorial.launching.supervisor import Supervisor

OUTPUT_TAIL_LINES = 15


class ScriptJob(Supervisor[RankProcess]):
    def __init__(self, scratch: Scratch) -> None:
        super().__init__()
        self.scratch = scratch
        self.token = uuid.uuid4().hex
        self.output_tail: deque[str] = deque(maxlen=OUTPUT_TAIL_LINES)
        self.process_tree: dict[int, psutil.Process] = {}

    def on_line(self, number: int, line: str) -> None:
        if line.strip():
            self.output_tail.append(line[:300].replace(str(self.scratch.overlay), ""))

    @contextmanager
    def supervising(self) -> Iterator[None]:
        """Kill the script's processes at the end of the block, or if this process is killed."""
        reaper = subprocess.Popen(
            python_module("ddp_tutorial.launching.reaper", self.token),
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        try:
            yield
        finally:
            self.kill_process_tree()
            self.close()
            reaper.communicate()

    def start_process(
        self,
        starter: Callable[[Path, int, str], RankProcess],
        module: str,
        index: int,
        environment: dict[str, str],
    ) -> None:
        """Call `module.run_rank(folder, index)` in a new process."""
        settings = {
            "environment": environment | {JOB_ID_VAR: self.token},
            "folder": os.getcwd(),
            "path": [entry for entry in map(str, sys.path) if os.path.isabs(entry)],
        }
        self.scratch.settings(index).write_text(json.dumps(settings))
        process = starter(self.scratch.root, index, module)
        self.watch(process, process.output)

    def update_process_tree(self) -> None:
        for number in self.running():
            with suppress(psutil.Error):
                parent = psutil.Process(self.processes[number].pid)
                self.process_tree |= {
                    process.pid: process for process in (parent, *parent.children(True))
                }

    def kill_process_tree(self) -> None:
        """Kill all descendants, including any that have left their Unix process group."""
        self.update_process_tree()
        for process in self.process_tree.values():
            with suppress(psutil.Error):
                process.kill()
