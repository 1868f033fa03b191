"""Installs all the hooks in a process. The order matters: later patches wrap earlier ones."""

import atexit
import os
import sys
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

# Import torch._dynamo before patching, because it lists torch's functions at import time.
import torch._dynamo
import torch.distributed.nn  # noqa: F401  Importing it after a group exists can crash gloo at exit.

from ddp_tutorial.checking.cuda.amp import simulate_mixed_precision
from ddp_tutorial.checking.cuda.hub_kernels import HUB_KERNEL_USERS
from ddp_tutorial.checking.cuda.modules import keep_fsdp_on_cpu, patch_modules_for_cpu
from ddp_tutorial.checking.cuda.nccl import accept_nccl_calls
from ddp_tutorial.checking.cuda.queries import mock_cuda_api
from ddp_tutorial.checking.cuda.tensors import keep_tensors_on_cpu
from ddp_tutorial.checking.launchers import NODE_VARIABLE
from ddp_tutorial.checking.plan import ScratchDir
from ddp_tutorial.checking.recording.ast_rewrite import rewrite_user_files
from ddp_tutorial.checking.recording.checkpoints import CheckpointHooks
from ddp_tutorial.checking.recording.collectives import CollectiveHooks
from ddp_tutorial.checking.recording.compatibility import is_incompatibility, record_incompatibility
from ddp_tutorial.checking.recording.conditions import ConditionHooks
from ddp_tutorial.checking.recording.exits import record_exit, report_stalls
from ddp_tutorial.checking.recording.first_step import FirstStepHooks
from ddp_tutorial.checking.recording.forwards import ForwardHooks
from ddp_tutorial.checking.recording.gpu_usage import GpuUsage
from ddp_tutorial.checking.recording.library_loops import shorten_library_loops
from ddp_tutorial.checking.recording.loaders import LoaderHooks
from ddp_tutorial.checking.recording.loops import LoopHooks
from ddp_tutorial.checking.recording.metrics import MetricHooks
from ddp_tutorial.checking.recording.recorder import Recorder
from ddp_tutorial.checking.recording.rendezvous import force_local_rendezvous
from ddp_tutorial.checking.recording.resuming import ResumeHooks
from ddp_tutorial.checking.recording.schedulers import SchedulerHooks
from ddp_tutorial.checking.recording.steps import StepHooks
from ddp_tutorial.checking.recording.truncation import Truncator
from ddp_tutorial.instrumenting.patching import Function, intercept, on_import
from ddp_tutorial.instrumenting.protection import protect_files

NO_GPUS = "hidden-by-check"


def hide_real_gpus() -> None:
    """Hide real GPUs from the CUDA driver, without changing the script's `os.environ`."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == NO_GPUS:  # Inherited from an instrumented parent.
        del os.environ["CUDA_VISIBLE_DEVICES"]
    os.putenv("CUDA_VISIBLE_DEVICES", NO_GPUS)


class Instrumentation:
    def __init__(self, scratch: ScratchDir) -> None:
        self.recorder = recorder = Recorder(scratch.plan(), scratch)
        self.stall_detector_pid = 0
        self.failed_pid = 0
        hide_real_gpus()

        gpu_usage = GpuUsage(recorder)
        mode = keep_tensors_on_cpu(gpu_usage.gpus)
        mock_cuda_api(gpu_usage.gpus)
        patch_modules_for_cpu(gpu_usage.gpus)
        simulate_mixed_precision(mode)
        accept_nccl_calls()
        on_import(HUB_KERNEL_USERS | {"torch.distributed.fsdp": keep_fsdp_on_cpu})

        force_local_rendezvous(recorder, int(os.environ[NODE_VARIABLE]), self.start_stall_detector)
        self.steps = StepHooks(
            recorder, mode, ForwardHooks(recorder, mode), CollectiveHooks(recorder), gpu_usage
        )
        loops = LoopHooks(Truncator(recorder, self.steps.detect_manual_update))
        LoaderHooks(loops)
        FirstStepHooks(self.steps)
        rewrite_user_files(loops)
        shorten_library_loops(loops)
        SchedulerHooks(recorder)

        file_operations = protect_files(scratch, lambda: recorder.note("skipped a command"))
        checkpoints = CheckpointHooks(recorder, file_operations)
        ResumeHooks(recorder, self.steps, file_operations, checkpoints)
        on_import({"safetensors.torch": checkpoints.patch_safetensors})
        ConditionHooks(recorder)
        MetricHooks(recorder, mode)
        intercept(BaseProcess, "_bootstrap")(self.run_child)

    def start_stall_detector(self) -> None:
        """Start the detector once per process, because its thread does not survive a fork."""
        if self.stall_detector_pid != os.getpid():
            self.stall_detector_pid = os.getpid()
            report_stalls(self.recorder)

    def finish(self, error: BaseException | None = None) -> None:
        if self.failed_pid == os.getpid():  # A spawned process gets here again, as Python exits.
            return
        if error:
            self.failed_pid = os.getpid()
        self.steps.detect_manual_update()
        if error and is_incompatibility(error):
            record_incompatibility(self.recorder, error)
        record_exit(self.recorder, error)

    def run_child(self, original: Function, child: BaseProcess, *args: Any, **kwargs: Any) -> Any:
        @intercept(child, "run")
        def run(original_run: Function) -> None:
            try:
                original_run()
            except BaseException as error:
                # torch.multiprocessing.spawn turns an error into a SystemExit that has the error as
                # its context.
                is_wrapped = isinstance(error, SystemExit) and error.code and error.__context__
                self.finish(error.__context__ if is_wrapped else error)
                raise
            self.finish()

        return original(child, *args, **kwargs)


def instrument_new_interpreter(folder: Path) -> None:
    """Instrument a Python interpreter that the script itself has started."""
    instrumentation = Instrumentation(ScratchDir(folder))
    atexit.register(lambda: instrumentation.finish(getattr(sys, "last_value", None)))
