"""The models that the scripts can train."""

import torch
from torch import nn

from ddp_tutorial.errors import UsageError

MODEL_NAMES = ("mlp", "cnn", "resnet18", "resnet34", "resnet50", "resnet101", "resnet152")


def make_model(name: str = "mlp", *, classes: int = 10) -> nn.Module:
    """Build an untrained classifier. Its weights are initialized from torch's global RNG.

    `mlp` and `cnn` take 1 x 28 x 28 images. The ResNets are torchvision's, and also accept
    greyscale images.
    """
    if name == "mlp":
        # Unlike ReLU, GELU is smooth, so two runs that differ only by rounding stay close.
        return nn.Sequential(
            nn.Flatten(), nn.Linear(28 * 28, 128), nn.GELU(), nn.Linear(128, classes)
        )
    if name == "cnn":
        return nn.Sequential(
            nn.Conv2d(1, 16, kernel_size=3, padding=1),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Conv2d(16, 32, kernel_size=3, padding=1),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 7 * 7, 128),
            nn.ReLU(),
            nn.Linear(128, classes),
        )
    if name not in MODEL_NAMES:
        raise UsageError(f"Unknown model {name!r}. Use one of {', '.join(MODEL_NAMES)}.")
    import torchvision  # Slow to import, and only the ResNets need it.

    resnet = torchvision.models.get_model(name, num_classes=classes)
    resnet.register_forward_pre_hook(grey_to_colour)  # A hook keeps torchvision's state_dict keys.
    return resnet


def grey_to_colour(_model: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return inputs[0].expand(-1, 3, -1, -1)


def input_shape(name: str) -> tuple[int, int, int]:
    """Return the (channels, height, width) to which images are resized for this model."""
    return (3, 224, 224) if name.startswith("resnet") else (1, 28, 28)
