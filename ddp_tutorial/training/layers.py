"""What `fit` and `evaluate` need to know about a model's layers."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn


def uncompiled_name(name: str) -> str:
    """Return a layer's or parameter's name without the `_orig_mod` that torch.compile adds."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def named_layers(model: nn.Module) -> dict[str, nn.Module]:
    # A compiled layer is listed after its wrapper, so it replaces the wrapper under their one name.
    return {uncompiled_name(name): layer for name, layer in model.named_modules()}


def named_params(model: nn.Module) -> dict[str, nn.Parameter]:
    return {uncompiled_name(name): param for name, param in model.named_parameters()}


def uncompiled_state_dict(model: nn.Module) -> dict[str, Any]:
    return rename_keys(model.state_dict(), uncompiled_name)


def load_uncompiled_state_dict(model: nn.Module, state_dict: dict[str, Any]) -> None:
    """Load `state_dict` whether or not it, or `model`, has compiled parts."""
    layer_names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    model_names = {uncompiled_name(name): name for name in (*layer_names, *model.state_dict())}

    def name_in_model(saved_name: str) -> str:
        name = uncompiled_name(saved_name)
        return model_names.get(name, name)

    model.load_state_dict(rename_keys(state_dict, name_in_model))


def rename_keys(state_dict: dict[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    renamed: Any = OrderedDict((rename(key), value) for key, value in state_dict.items())
    layer_versions = getattr(state_dict, "_metadata", {})
    renamed._metadata = OrderedDict((rename(key), value) for key, value in layer_versions.items())
    return renamed


def frozen_eval_layers(model: nn.Module) -> list[nn.Module]:
    """Return the layers that the user froze on purpose: in eval(), with no trainable parameter."""
    frozen = []
    for layer in model.modules():
        params = list(layer.parameters())
        if params:
            is_frozen = not any(param.requires_grad for param in params)
        else:  # BatchNorm with affine=False counts, unless the whole model was put in eval().
            is_frozen = model.training and bool(list(layer.buffers()))
        if is_frozen and not layer.training:
            frozen += [child for child in layer.modules() if not child.training]
    return frozen


def set_training_mode(model: nn.Module) -> None:
    """Call model.train(), but leave frozen layers, such as a pretrained backbone, in eval()."""
    frozen = frozen_eval_layers(model)
    model.train()
    for layer in frozen:
        layer.training = False
