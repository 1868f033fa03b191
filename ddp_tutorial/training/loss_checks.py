"""Watching a user's loss_fn for ignored labels, and for mistakes that would raise no error."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from ddp_tutorial.errors import UsageError
from ddp_tutorial.training.tensors import leaves_of

OTHER_LOSSES = (
    'For regression, pass loss_fn=nn.MSELoss(reduction="none"). For binary or multi-label '
    'classification, pass loss_fn=nn.BCEWithLogitsLoss(reduction="none").'
)


class LossWatcher(TorchFunctionMode):
    """Sees every torch call inside a loss_fn, whose result alone would not show these things."""

    def __init__(self, outputs: Any, labels: torch.Tensor) -> None:
        super().__init__()
        self.ignored_label_masks: list[torch.Tensor] = []
        # These hold the tensors computed so far, which keeps their ids from being reused.
        self.from_labels = tensors_by_id(labels)
        self.from_outputs = tensors_by_id(outputs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.cross_entropy, F.nll_loss):
            logits, labels = args  # torch passes all the other arguments by name.
            if func is F.cross_entropy:
                require_several_classes(logits)
            if not labels.is_floating_point():
                self.ignored_label_masks.append(labels == kwargs["ignore_index"])

        result = func(*args, **kwargs)

        operands = tensors_by_id((args, kwargs))
        predictions = [operands[key] for key in operands if key in self.from_outputs]
        targets = [operands[key] for key in operands if key in self.from_labels]
        if predictions and targets:
            require_no_batch_broadcast(predictions[0], targets[0], result)
        if predictions:
            self.from_outputs |= tensors_by_id(result)
        elif targets:
            self.from_labels |= tensors_by_id(result)
        return result


def tensors_by_id(value: Any) -> dict[int, torch.Tensor]:
    return {id(leaf): leaf for leaf in leaves_of(value) if isinstance(leaf, torch.Tensor)}


def require_no_batch_broadcast(outputs: Any, labels: torch.Tensor, result: Any) -> None:
    """Reject shapes such as (N, 1) and (N,), which pair every output with every label."""
    if not (torch.is_tensor(outputs) and torch.is_tensor(result)) or outputs.ndim == labels.ndim:
        return
    batch_dim = labels.shape[:1]
    is_all_pairs = outputs.shape[:1] == batch_dim and result.shape[:2] == batch_dim * 2
    if is_all_pairs and result.numel() > max(outputs.numel(), labels.numel()):
        raise UsageError(
            f"loss_fn broadcasts outputs of shape {tuple(outputs.shape)} and labels of shape "
            f"{tuple(labels.shape)} to {tuple(result.shape)}, so it compares each output with "
            "every sample's label. Give both the same shape, for example with squeeze(1). "
            "If you do want all pairs, use batch_loss."
        )


def require_several_classes(logits: torch.Tensor) -> None:
    if logits.ndim > 1 and logits.size(1) == 1:
        raise UsageError(
            f"Cross-entropy is always 0 for outputs of shape {tuple(logits.shape)}, because it "
            f"needs one logit for each of at least two classes. {OTHER_LOSSES}"
        )


def require_class_labels(logits: Any, labels: torch.Tensor) -> None:
    """Check that the default loss suits the task. Reading float labels waits for the GPU."""
    if not isinstance(logits, torch.Tensor) or logits.ndim < 2:
        raise UsageError(
            "The default loss is cross-entropy, which needs the model to return logits of shape "
            f"(batch, classes). {OTHER_LOSSES}"
        )
    require_several_classes(logits)
    if not labels.is_floating_point():
        return
    if labels.shape == logits.shape:
        sums_to_one = (labels.float().sum(dim=1) - 1).abs() < 0.05
        if sums_to_one.all() and labels.min() >= 0:
            return
    raise UsageError(
        "The default loss is cross-entropy, which needs integer class indices or class "
        f"probabilities as labels, but these are other floats. {OTHER_LOSSES}"
    )
