"""Records the model's inputs, and the random numbers drawn during training."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from ddp_tutorial.checking.cuda.tensors import KeepOnCpu
from ddp_tutorial.checking.events import ForwardPass, RandomDraw
from ddp_tutorial.checking.recording import tensor_summaries
from ddp_tutorial.checking.recording.recorder import Recorder
from ddp_tutorial.instrumenting.patching import Function, intercept

MAX_RECORDED_STEPS = 256  # Later steps are counted but not recorded.
MAX_EVENTS_PER_STEP = 16
RANDOM_FUNCTIONS = (
    *(torch.rand, torch.randn, torch.rand_like, torch.randn_like, torch.normal, torch.bernoulli),
    *(torch.Tensor.normal_, torch.Tensor.uniform_, torch.Tensor.bernoulli_, functional.dropout),
)


class ForwardHooks:
    """A forward pass counts as training only once a backward pass reaches its output."""

    def __init__(self, recorder: Recorder, mode: KeepOnCpu) -> None:
        self.recorder, self.gpus = recorder, mode.gpus
        self.trained: list[ForwardPass] = []
        self.draws: list[RandomDraw] = []
        self.names = WeakIdKeyDictionary()
        self.named_modules = WeakIdKeyDictionary()
        self.batchnorm_batch_sizes: list[int] = []
        self.is_on_gpu = False
        intercept(nn.Module, "_call_impl")(self.call)
        mode.observers |= dict.fromkeys(RANDOM_FUNCTIONS, self.record_random_draw)

    def take(self) -> tuple[list[ForwardPass], list[RandomDraw]]:
        """Return and clear the forward passes and random draws since the last step."""
        taken = self.trained[:MAX_EVENTS_PER_STEP], self.draws
        self.trained, self.draws = [], []
        return taken

    def call(self, original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        recorder = self.recorder
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            self.record_batchnorm(module, args)
        # Keep the recording code out of a traced or compiled graph.
        if torch.jit.is_tracing() or torch.compiler.is_compiling():
            return original(module, *args, **kwargs)
        # Losses and image transforms are modules too, but they have no parameters.
        if not recorder.in_top_level_code or next(module.parameters(), None) is None:
            return original(module, *args, **kwargs)

        recorder.counts.forwards += 1
        may_train = torch.is_grad_enabled() and recorder.counts.steps < MAX_RECORDED_STEPS
        sample_hashes = tensor_summaries.hash_samples([args, kwargs]) if may_train else []
        rng_before = tensor_summaries.torch_rng_hash() if may_train else 0
        self.batchnorm_batch_sizes = []
        recorder.in_forward = True
        try:
            output = original(module, *args, **kwargs)
        finally:
            recorder.in_forward = False
        if may_train:
            self.record_parameter_names(module)
            smallest = min(self.batchnorm_batch_sizes, default=None)
            rng_hash = self.rng_hash_if_used(rng_before)
            self.record_on_backward(
                ForwardPass(
                    recorder.current_location(),
                    sample_hashes,
                    recorder.loader_pass,
                    rng_hash,
                    smallest,
                ),
                output,
            )
        return output

    def record_batchnorm(self, layer: nn.Module, args: tuple) -> None:
        if layer.training and isinstance(layer, nn.SyncBatchNorm):
            self.recorder.note("SyncBatchNorm")
        elif layer.training and args and self.recorder.in_forward:
            self.batchnorm_batch_sizes.append(len(args[0]))

    def rng_hash_if_used(self, before: int) -> int | None:
        after = tensor_summaries.torch_rng_hash()
        if after == before:
            return None
        return tensor_summaries.digest(f"{before} {after} {self.gpu_seed}".encode())

    def record_parameter_names(self, module: nn.Module) -> None:
        if module not in self.named_modules:
            self.named_modules[module] = True
            for name, weight in module.named_parameters():
                self.names.setdefault(
                    weight, name.removeprefix("_orig_mod.").removeprefix("module.")
                )

    def record_on_backward(self, forward: ForwardPass, output: Any) -> None:
        unreached = [forward]

        def on_backward(gradients: object) -> None:
            if unreached and self.recorder.in_backward:
                self.trained.append(unreached.pop())

        for tensor in tensor_summaries.tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(on_backward)

    def record_random_draw(self, values: Any) -> None:
        recorder = self.recorder
        is_training = recorder.in_top_level_code and 0 < recorder.counts.steps < MAX_RECORDED_STEPS
        if (
            not is_training
            or len(self.draws) >= MAX_EVENTS_PER_STEP
            or not tensor_summaries.is_readable(values)
        ):
            return
        if values.numel() > 1:  # Ranks often draw the same scalar on purpose, to take one branch.
            contents = tensor_summaries.digest(tensor_summaries.as_bytes(values).tobytes())
            draw = tensor_summaries.digest(f"{contents} {self.gpu_seed}".encode())
            self.draws.append(RandomDraw(recorder.current_location(), len(values), draw))

    @property
    def gpu_seed(self) -> int | None:
        return self.gpus.seed if self.is_on_gpu else None
