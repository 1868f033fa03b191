"""With this folder on PYTHONPATH, every Python that imports torch sees STAND_IN_GPUS GPUs."""

import os
import runpy
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path

original_exec_module = SourceFileLoader.exec_module


def install_after_torch(loader, module):
    original_exec_module(loader, module)
    if module.__name__ == "torch":
        from strict_cuda import install

        install(int(os.environ["STAND_IN_GPUS"]))


# torchrun's own process does no computing, so it does not need the stand-in.
if not any("torch.distributed.run" in word for word in sys.orig_argv):
    SourceFileLoader.exec_module = install_after_torch

# Python runs only one sitecustomize, and this file hides the one in quick_start/. Running that one
# last makes its pause of the garbage collector cover the stand-in's imports too.
runpy.run_path(str(Path(__file__).parents[1] / "quick_start/sitecustomize.py"))
