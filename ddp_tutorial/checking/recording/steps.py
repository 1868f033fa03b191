"""Records each optimizer step: the weights, the rank's local gradient, and the applied gradient."""

import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from ddp_tutorial.checking.cuda.tensors import KeepOnCpu
from ddp_tutorial.checking.events import MANUAL_UPDATE, Loss, Step
from ddp_tutorial.checking.recording.collectives import GRADIENT_SYNC, CollectiveHooks
from ddp_tutorial.checking.recording.forwards import MAX_RECORDED_STEPS, ForwardHooks
from ddp_tutorial.checking.recording.gpu_usage import GpuUsage
from ddp_tutorial.checking.recording.losses import (
    SCALED_AT,
    describe_loss,
    find_grad_accumulators,
    may_have_functional_collective,
)
from ddp_tutorial.checking.recording.recorder import Recorder
from ddp_tutorial.checking.recording.tensor_summaries import (
    PROJECTION_SIZE,
    is_readable,
    project,
    project_all,
)
from ddp_tutorial.instrumenting.patching import Function, intercept

SCALING_FUNCTIONS = (
    *(torch.div, torch.Tensor.div, torch.Tensor.div_, torch.Tensor.__truediv__),
    *(torch.mul, torch.Tensor.mul, torch.Tensor.mul_, torch.Tensor.__mul__),
)
CLIPPING_FUNCTIONS = ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_")


@dataclass
class GradientHistory:
    """What has happened to one parameter's `.grad` since it was last cleared."""

    local_grads: np.ndarray = field(default_factory=lambda: np.zeros(PROJECTION_SIZE))
    before_clipping: np.ndarray | None = None
    all_reduces: int = 0
    is_synced: bool = False

    def add(self, grad_outputs: tuple[torch.Tensor | None, ...]) -> None:
        self.local_grads = self.local_grads + project(grad_outputs[0])
        self.is_synced = False

    def sync(self) -> None:
        self.all_reduces += 1
        self.is_synced = True


class StepHooks:
    def __init__(
        self,
        recorder: Recorder,
        mode: KeepOnCpu,
        forwards: ForwardHooks,
        collectives: CollectiveHooks,
        gpu_usage: GpuUsage,
    ) -> None:
        self.recorder, self.mode = recorder, mode
        self.forwards, self.collectives, self.gpu_usage = forwards, collectives, gpu_usage
        self.gradients = WeakIdKeyDictionary()
        self.wrapped_weights = WeakIdKeyDictionary()
        self.will_sync: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self.optimizers: list[int] = []
        self.depth = 0  # One optimizer may call another.
        self.step: Step | None = None
        self.hooked: set[int] = set()
        self.syncing: list[nn.Parameter] = []  # The parameters that DDP averages in this backward.
        # Keyed by the data pointer of each `.grad` after the latest backward pass.
        self.by_address: dict[int, GradientHistory] = {}
        self.losses: list[Loss] = []
        self.pending_manual_update: tuple[list[torch.Tensor], Step] | None = None

        intercept(torch.autograd, "_engine_run_backward")(self.backward)
        intercept(DistributedDataParallel, "_post_forward")(self.after_ddp_forward)
        intercept(DistributedDataParallel, "__init__")(self.ddp_init)
        intercept(nn.Module, "load_state_dict")(
            partial(collectives.note_and_call, "loaded weights")
        )
        intercept(Optimizer, "__init__")(self.optimizer_init)
        for name in CLIPPING_FUNCTIONS:
            intercept(nn.utils, name, nn.utils.clip_grad)(self.clip)
        register_optimizer_step_pre_hook(self.before_step)
        register_optimizer_step_post_hook(self.after_step)
        collectives.on_all_reduce = self.record_all_reduce
        mode.observers |= dict.fromkeys(SCALING_FUNCTIONS, self.record_scaling)

    @property
    def is_recording(self) -> bool:
        return self.recorder.counts.steps < MAX_RECORDED_STEPS

    def record_scaling(self, result: Any) -> None:
        node: Any = getattr(result, "grad_fn", None)
        if node is not None and result.dim() == 0:
            node.metadata[SCALED_AT] = self.recorder.current_location()

    def record_all_reduce(self, tensor: torch.Tensor) -> None:
        if is_readable(tensor) and (gradient := self.by_address.get(tensor.data_ptr())):
            gradient.sync()

    def optimizer_init(self, original: Function, *args: Any, **kwargs: Any) -> None:
        self.recorder.note("made an optimizer")
        original(*args, **kwargs)

    def ddp_init(self, original: Function, ddp_model: Any, /, *args: Any, **kwargs: Any) -> None:
        original(ddp_model, *args, **kwargs)
        for weight in ddp_model.parameters():
            self.wrapped_weights[weight] = True

    def after_ddp_forward(self, original: Function, ddp_model: Any, output: Any) -> Any:
        if torch.is_grad_enabled() and ddp_model.require_backward_grad_sync:
            self.will_sync.add(ddp_model)
        return original(ddp_model, output)

    def backward(
        self, original: Function, roots: Any, grad_outputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        recorder = self.recorder
        if not kwargs.get("accumulate_grad"):  # torch.autograd.grad() does not fill `.grad`.
            with self.mode:
                return original(roots, grad_outputs, *args, **kwargs)

        is_outermost = not recorder.in_backward  # Activation checkpointing nests backward calls.
        nodes = find_grad_accumulators(roots)
        if is_outermost:
            self.begin_backward(roots, grad_outputs, [node.variable for node in nodes])
        hooks = self.add_gradient_hooks(nodes) if self.is_recording else []
        recorder.in_backward, collectives = True, recorder.counts.collectives
        try:
            with self.mode:  # Tensor.backward() disables the mode, so enter it again.
                return original(roots, grad_outputs, *args, **kwargs)
        finally:
            for hook in hooks:
                hook.remove()
            has_collective = recorder.counts.collectives > collectives
            if has_collective or (
                not recorder.counts.steps and may_have_functional_collective(roots)
            ):
                recorder.note("collective in backward")
            if is_outermost:
                recorder.in_backward = False
                self.end_backward([node.variable for node in nodes])

    def begin_backward(self, roots: Any, grad_outputs: Any, leaves: list[torch.Tensor]) -> None:
        recorder = self.recorder
        self.detect_manual_update()
        recorder.note("backward")
        if not recorder.has_pending_gradients:
            self.losses = []
        if self.is_recording and len(self.losses) < MAX_RECORDED_STEPS:
            self.losses.append(
                describe_loss(roots[0], grad_outputs[0], recorder.current_location())
            )
        recorder.counts.backwards += 1
        recorder.has_pending_gradients = True
        self.hooked.clear()
        self.by_address = {}
        self.gpu_usage.record_training(leaves)
        self.forwards.is_on_gpu = bool(self.gpu_usage.weight_gpus)

        self.syncing = []
        leaf_ids = set(map(id, leaves))
        for ddp_model in list(self.will_sync):
            if not leaf_ids.isdisjoint(map(id, ddp_model.parameters())):
                self.will_sync.discard(ddp_model)
                self.syncing += ddp_model.parameters()
                with self.collectives.single_collective(GRADIENT_SYNC, ddp_model.process_group):
                    pass

    def add_gradient_hooks(self, nodes: list[Any]) -> list[Any]:
        hooks = []
        for node in nodes:
            weight = node.variable
            if id(weight) in self.hooked or not is_readable(weight):
                continue
            self.hooked.add(id(weight))
            if weight not in self.gradients or not project(weight.grad).any():
                self.gradients[weight] = GradientHistory()
            self.gradients[weight].before_clipping = None
            hooks.append(node.register_prehook(self.gradients[weight].add))
        return hooks

    def end_backward(self, leaves: list[torch.Tensor]) -> None:
        for weight in self.syncing:
            if weight in self.gradients:
                self.gradients[weight].sync()
        self.by_address = {
            weight.grad.data_ptr(): self.gradients[weight]
            for weight in leaves
            if weight in self.gradients and weight.grad is not None and is_readable(weight.grad)
        }
        if not self.optimizers:
            weights = [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)] or leaves
            weights = sorted(filter(is_readable, weights), key=self.name_of)
            self.pending_manual_update = weights, self.describe_step(MANUAL_UPDATE, weights, [])

    def detect_manual_update(self) -> None:
        """Detect a step taken without an optimizer, which shows only as a change in the weights."""
        if self.optimizers or self.pending_manual_update is None:
            return
        weights, step = self.pending_manual_update
        if not all(map(is_readable, weights)):
            return
        now = project_all(weights)
        if not np.array_equal(now, step.weights, equal_nan=True):
            step.weights_after = now
            # Any averaging happened after the gradients were recorded, so they are unreliable.
            if not step.all_reduces:
                step.local_grads = step.applied_grads = None
            self.pending_manual_update = None
            self.finish_step(step)

    def clip(self, original: Function, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        weights = [parameters] if torch.is_tensor(parameters) else list(parameters)
        for weight in weights if self.is_recording else ():
            gradient = self.gradients.get(weight)
            if gradient and gradient.before_clipping is None:
                gradient.before_clipping = project(weight.grad)
        return original(weights, *args, **kwargs)

    def name_of(self, weight: torch.Tensor) -> str:
        return self.forwards.names.get(weight) or f"a parameter of shape {list(weight.shape)}"

    def describe_step(
        self, optimizer: int, weights: list[Any], learning_rates: list[float]
    ) -> Step:
        if not all(is_readable(weight) and not is_flattened(weight) for weight in weights):
            self.recorder.note("sharded")
            weights = []
        gradients = [self.gradients.get(weight) or GradientHistory() for weight in weights]
        applied_grads = project_all([weight.grad for weight in weights])
        for row, gradient in enumerate(gradients):
            if gradient.before_clipping is not None:
                applied_grads[row] = gradient.before_clipping
        return Step(
            location=self.recorder.current_location(),
            optimizer=optimizer,
            names=[self.name_of(weight) for weight in weights],
            weights=project_all(weights),
            weights_after=None,
            local_grads=np.array([gradient.local_grads for gradient in gradients]).reshape(
                -1, PROJECTION_SIZE
            ),
            applied_grads=applied_grads,
            reached_by_backward=[weight in self.gradients for weight in weights],
            learning_rates=learning_rates,
            all_reduces=max((each.all_reduces for each in gradients), default=0),
            added_after_sync=any(each.all_reduces and not each.is_synced for each in gradients),
            has_ddp=any(weight in self.wrapped_weights for weight in weights),
            losses=list(self.losses),
            forwards=[],
            draws=[],
            loop_run=next(reversed(self.recorder.iterations), None),
            collectives=self.recorder.counts.collectives,
            backwards=self.recorder.counts.backwards,
        )

    def before_step(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        self.depth += 1
        if self.depth > 1 or not self.is_recording:
            return args, kwargs
        if id(optimizer) not in self.optimizers:
            self.optimizers.append(id(optimizer))
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self.begin_step(optimizer)
            return args, kwargs

        def recording_closure() -> Any:
            """Lightning and L-BFGS run the forward and backward passes inside the step."""
            loss = closure()
            if self.step is None:
                self.begin_step(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], recording_closure, *args[2:]), kwargs
        return args, {**kwargs, "closure": recording_closure}

    def begin_step(self, optimizer: Optimizer) -> None:
        learning_rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
        number = self.optimizers.index(id(optimizer))
        self.step = self.describe_step(number, weights_of(optimizer), learning_rates)

    def after_step(self, optimizer: Optimizer, *call: object) -> None:
        self.depth -= 1
        if self.depth:
            return
        step, self.step, weights = self.step, None, weights_of(optimizer)
        if step and step.names and self.recorder.counts.steps < len(self.optimizers):
            step.weights_after = project_all(weights)
        for weight in weights:
            if gradient := self.gradients.get(weight):
                gradient.all_reduces, gradient.before_clipping = 0, None
        self.finish_step(step)

    def finish_step(self, step: Step | None) -> None:
        forwards, draws = self.forwards.take()
        if step and self.is_recording:
            step.forwards, step.draws = forwards, draws
            self.recorder.write(step)
        elif not self.is_recording:
            self.recorder.note("unrecorded steps")
        self.by_address = {}  # The addresses may be reused for other tensors from now on.
        self.recorder.counts.steps += 1
        self.recorder.has_pending_gradients = False


def is_flattened(weight: torch.Tensor) -> bool:
    """Whether this is a flat parameter of FSDP1, or a view of one."""
    return hasattr(weight, "_fqns") or getattr(weight, "_fsdp_flattened", False)


def weights_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]
