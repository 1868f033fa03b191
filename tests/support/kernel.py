"""A real Jupyter kernel, driven cell by cell."""

import re
import textwrap
from dataclasses import dataclass, field

from jupyter_client.manager import KernelManager

from ddp_tutorial.course.run import CurrentPythonKernel

IMPORTS = """
    import os, sys, time, torch, torch.distributed as dist
    from ddp_tutorial import launch, process_group
"""


@dataclass
class Reply:
    output: str = ""
    error: str | None = None
    traceback: str = ""
    displays: list = field(default_factory=list)  # An update replaces the display's data.


class Kernel:
    def __init__(self, folder, first_cell=IMPORTS):
        self.folder = folder
        self.manager = KernelManager(kernel_spec_manager=CurrentPythonKernel())
        self.manager.start_kernel(cwd=str(folder))
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=120)
        self.run(first_cell)

    def send(self, code):
        self.request = self.client.execute(textwrap.dedent(code).strip(), stop_on_error=False)
        self.reply = Reply()

    def read(self, until=lambda output: False):
        """Collect the cell's output until the cell ends or `until(output)` is true."""
        while not until(self.reply.output):
            message = self.client.get_iopub_msg(timeout=120)
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != self.request:
                continue
            if kind == "stream":
                self.reply.output += content["text"]
            elif kind == "display_data":
                self.reply.displays.append(content)
            elif kind == "update_display_data":
                for display in self.reply.displays:
                    if display["transient"] == content["transient"]:
                        display["data"] = content["data"]
            elif kind == "error":
                self.reply.error = content["ename"]
                self.reply.traceback = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))
            elif kind == "status" and content["execution_state"] == "idle":
                break
        return self.reply

    def run(self, code, error=None):
        self.send(code)
        reply = self.read()
        assert reply.error == error, reply.traceback
        return reply

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
