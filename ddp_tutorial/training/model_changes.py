"""Changes to the model that its state_dict does not show, such as freezing a layer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ddp_tutorial.training.layers import frozen_eval_layers, named_layers, named_params
from ddp_tutorial.training.tensors import PLAIN_TYPES, is_plain, to_device

SAVED_ELSEWHERE = {"_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "training"}
REMOVED = "nothing"  # Snapshots store this as the class of a layer that on_epoch removed.


class ModelChanges:
    """Saves only what the run changed, so that everything else follows the script on resuming."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.initial_requires_grad = self.requires_grad_flags()
        self.initial_eval_flags = self.eval_flags()
        self.replaced_layers: dict[str, str] = {}  # It maps a layer's name to its new class.
        self.changed_attributes: set[tuple[str, str]] = set()  # (layer name, attribute name)

    def requires_grad_flags(self) -> dict[str, bool]:
        return {name: param.requires_grad for name, param in named_params(self.model).items()}

    def eval_flags(self) -> dict[str, bool]:
        frozen_ids = set(map(id, frozen_eval_layers(self.model)))
        return {name: id(layer) in frozen_ids for name, layer in named_layers(self.model).items()}

    def layer_classes(self) -> dict[str, str]:
        return {name: type(layer).__name__ for name, layer in named_layers(self.model).items()}

    def attributes(self) -> dict[tuple[str, str], Any]:
        attributes = {}
        for layer_name, layer in named_layers(self.model).items():
            non_persistent_buffers = {
                name: layer._buffers[name] for name in layer._non_persistent_buffers_set
            }
            for name, value in (vars(layer) | non_persistent_buffers).items():
                if name not in SAVED_ELSEWHERE:
                    attributes[layer_name, name] = value
        return attributes

    @contextmanager
    def track(self) -> Iterator[None]:
        """Record the layers and attributes, such as a Dropout's p, that the block changes."""
        tokens_before = {key: change_token(value) for key, value in self.attributes().items()}
        classes_before = self.layer_classes()
        yield
        classes_after = dict.fromkeys(classes_before, REMOVED) | self.layer_classes()
        self.replaced_layers |= changed_items(classes_after, classes_before)
        for key, value in self.attributes().items():
            _, name = key
            if key in tokens_before:
                if tokens_before[key] != change_token(value):
                    self.changed_attributes.add(key)
            elif not name.startswith("_"):  # A new private attribute is a library's bookkeeping.
                self.changed_attributes.add(key)

    def state_dict(self) -> dict[str, Any]:
        attributes = self.attributes() if self.changed_attributes else {}
        keys = sorted(self.changed_attributes & attributes.keys())
        return {
            "trains": changed_items(self.requires_grad_flags(), self.initial_requires_grad),
            "in eval": changed_items(self.eval_flags(), self.initial_eval_flags),
            "kinds": self.replaced_layers,
            "attributes": {key: attributes[key] for key in keys if is_plain(attributes[key])},
            "lost": [".".join(key).strip(".") for key in keys if not is_plain(attributes[key])],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        layers = named_layers(self.model)
        params = named_params(self.model)
        layer_classes = self.layer_classes()
        self.replaced_layers = state_dict["kinds"]
        for name, saved_class in self.replaced_layers.items():
            if layer_classes.get(name, REMOVED) != saved_class:
                change = f"replaced layer {name} with {saved_class}"
                if saved_class == REMOVED:
                    change = f"removed layer {name}"
                raise ValueError(f"on_epoch {change}, so the script must build the model that way")
        for name, requires_grad in state_dict["trains"].items():
            params[name].requires_grad_(requires_grad)
        for name, is_in_eval in state_dict["in eval"].items():
            layers[name].training = not is_in_eval
        for (layer_name, name), value in state_dict["attributes"].items():
            current: Any = getattr(layers[layer_name], name, None)
            on_same_device = current if torch.is_tensor(current) else next(self.model.parameters())
            setattr(layers[layer_name], name, to_device(value, on_same_device.device))
            self.changed_attributes.add((layer_name, name))


def changed_items(after: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in after.items() if before.get(name) != value}


def change_token(value: Any, depth: int = 3) -> Any:
    """Return something that differs once `value` has been replaced or modified in place."""
    if isinstance(value, PLAIN_TYPES):
        return repr(value)  # NaN does not equal itself, but its repr does.
    if type(value) is torch.Tensor:
        # The version counter misses writes through .data, so the repr is compared too.
        return id(value), value.is_inference() or value._version, repr(value)
    if isinstance(value, list | tuple | dict) and depth:
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return [change_token(item, depth - 1) for item in items]
    if hasattr(value, "__dict__") and not callable(value) and depth:  # A config object, say.
        return id(value), change_token(vars(value), depth - 1)
    return id(value)
