"""Speeds up `import torch` in the Python processes that the tests start. It is on their PYTHONPATH.

A third of that import is spent in the garbage collector, scanning objects that are all still in
use. So the collector is paused during the import, and those objects are frozen afterwards. Doing
the same for torch._dynamo would be wrong: it is imported in the middle of a script, and frozen
garbage would keep the process group alive.
"""

import gc
from importlib.machinery import SourceFileLoader

execute = SourceFileLoader.exec_module


def execute_without_collecting(loader, module):
    if module.__name__ != "torch" or not gc.isenabled():
        return execute(loader, module)
    gc.disable()
    try:
        execute(loader, module)
    finally:
        gc.freeze()
        gc.enable()


SourceFileLoader.exec_module = execute_without_collecting
