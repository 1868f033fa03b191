"""Labelled images held in memory."""

import torch
from torch.utils.data import Dataset


class Images(Dataset[tuple[torch.Tensor, int]]):
    """(image, label) pairs. Pixels are stored as uint8 and returned as floats from 0 to 1."""

    def __init__(self, pixels: torch.Tensor, labels: torch.Tensor, classes: list[str]) -> None:
        self.pixels = pixels
        self.labels = labels
        self.classes = classes

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.pixels[index] / 255, int(self.labels[index])


def synthetic_images(split: str) -> Images:
    """Generate ten block patterns with heavy Gaussian noise. Every rank gets the same images."""
    patterns = torch.rand(10, 1, 7, 7, generator=torch.Generator().manual_seed(0))
    patterns = patterns.repeat_interleave(4, dim=2).repeat_interleave(4, dim=3)
    count, seed = (2048, 1) if split == "train" else (1000, 2)
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(10, (count,), generator=generator)
    noise = torch.randn(count, 1, 28, 28, generator=generator)
    pixels = ((patterns[labels] ** 2 + noise - 0.5).clamp(0, 1) * 255).byte()
    return Images(pixels, labels, [f"pattern {label}" for label in range(10)])
