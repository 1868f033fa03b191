"""Stop and resume a template that has dropout, BatchNorm and random augmentation."""

import functools
import re

import torch

from support import load
from support.templates import (
    AWKWARD_MODEL,
    RESUMABLE,
    edited,
    error_on_warm_ranks,
    on_warm_ranks,
)

EPOCHS = ("--epochs", 2)  # On two ranks, an epoch has 16 steps.
# The augmentation uses all three global RNGs. Python and NumPy draw normal values in pairs, and
# keep the second one in their state, so only some samples draw one.
AUGMENTED_DATA = """
plain_data = build_data


def augment(image):
    shift = random.gauss(0, 0.1) if np.random.rand() < 0.5 else np.random.normal(0, 0.1)
    return image + shift + 0.1 * torch.randn_like(image)


def transform(inputs, targets, training):  # Only train_streaming.py calls this.
    return augment(inputs) if training else inputs, targets


class Augmented(TensorDataset):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return augment(image), label


def build_data():
    train_set, test_set = plain_data()
    return Augmented(*train_set[:1025]), TensorDataset(*test_set[:101])
"""


def write_script(name=RESUMABLE, after_step="", data=AUGMENTED_DATA):
    return edited(name, AWKWARD_MODEL, data, after_step, "with_hook.py" if after_step else None)


def stop_after(step, *flags, out="out", name=RESUMABLE, ranks=2, data=AUGMENTED_DATA):
    """Train until the last rank, and no other, receives SIGTERM after this many steps."""
    send_signal = f"if (step, rank) == ({step}, {ranks - 1}): os.kill(os.getpid(), signal.SIGTERM)"
    script = write_script(name, send_signal, data)
    error = error_on_warm_ranks(script, *EPOCHS, *flags, "--out", out, ranks=ranks)
    assert "Stopped by a signal" in error


def train_to_end(*flags, out="out", name=RESUMABLE, ranks=2, data=AUGMENTED_DATA):
    on_warm_ranks(write_script(name, data=data), *EPOCHS, *flags, "--out", out, ranks=ranks)


@functools.cache
def uninterrupted_weights(*flags, **options):
    train_to_end(*flags, out="reference", **options)
    return load("reference/model.pt")


def assert_equals_uninterrupted_run(*flags, **options):
    expected = uninterrupted_weights(*flags, **options)
    torch.testing.assert_close(load("out/model.pt"), expected, atol=0, rtol=0)


def resume_positions(output):
    """The epoch and the step of each resume."""
    found = re.findall(r"Resuming from out/snapshot.pt at epoch (\d+), step (\d+)", output)
    return [(int(epoch), int(step)) for epoch, step in found]
