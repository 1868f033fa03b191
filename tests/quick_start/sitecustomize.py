"""On PYTHONPATH in the tests, which start Python and import torch about a thousand times.

A third of that import is the garbage collector going over objects that are all still in use. It is
paused meanwhile, and afterwards looks only at newer objects. The same would be wrong for
torch._dynamo, which is imported in mid-script: its frozen garbage would keep the group alive.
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
