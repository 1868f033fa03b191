"""With this folder on PYTHONPATH, every Python that imports torch sees STAND_IN_GPUS GPUs."""

import gc
import os
import sys
from importlib.machinery import SourceFileLoader

execute = SourceFileLoader.exec_module


def execute_and_install(loader, module):
    if module.__name__ != "torch":
        return execute(loader, module)
    SourceFileLoader.exec_module = execute
    was_collecting = gc.isenabled()
    gc.disable()  # As in quick_start/, which this file hides.
    execute(loader, module)
    from strict_cuda import install

    install(int(os.environ["STAND_IN_GPUS"]))
    gc.freeze()
    if was_collecting:
        gc.enable()


if not any("torch.distributed.run" in word for word in sys.orig_argv):  # It computes nothing.
    SourceFileLoader.exec_module = execute_and_install
