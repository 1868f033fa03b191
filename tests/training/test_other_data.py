"""A run is never resumed on other data of the same size, and always on its own."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset, get_worker_info

from ddp_tutorial import UsageError, fit, stream_shards, write_shards

SAMPLES = 24


def train(dataset, epochs, **options):
    """Train on samples of any form: only the snapshot's view of the data matters here."""
    model = nn.Linear(1, 1)
    return fit(
        model,
        dataset,
        torch.optim.SGD(model.parameters(), lr=0.1),
        epochs=epochs,
        global_batch_size=8,
        collate_fn=len,
        batch_loss=lambda model, count: (model.weight.square().sum(), count),
        out="out",
        **options,
    )


def tensors(seed, label_seed=0):
    inputs = torch.randn(SAMPLES, 50, generator=torch.Generator().manual_seed(seed))
    labels = torch.randint(10, (SAMPLES,), generator=torch.Generator().manual_seed(label_seed))
    return inputs, labels


def pixels(seed):
    return np.random.default_rng(seed).integers(256, size=(SAMPLES, 4, 4), dtype=np.uint8)


def shards(seed):
    folder = Path(f"shards-{seed}")
    if not folder.exists():
        write_shards([(Image.fromarray(image), 0) for image in pixels(seed)], folder, 10)
    return stream_shards(folder, global_batch_size=8)


DATASETS = {
    "other inputs": lambda seed: TensorDataset(*tensors(seed)),
    "other labels": lambda seed: TensorDataset(*tensors(0, label_seed=seed)),
    "standardized": lambda seed: [(row - row.mean()) / row.std() for row in tensors(seed)[0]],
    "PIL images": lambda seed: [(Image.fromarray(image), 0) for image in pixels(seed)],
    "dicts of tokens": lambda seed: [{"ids": image.ravel().tolist()} for image in pixels(seed)],
    "texts": lambda seed: [f"{image[0]} stars" for image in pixels(seed)],
    "shards of the same names": shards,
}


@pytest.mark.parametrize("kind", DATASETS)
def test_other_data_is_rejected_and_the_run_is_left_alone(kind):
    train(DATASETS[kind](0), epochs=1)
    before = Path("out/snapshot.pt").read_bytes()
    for epochs in (1, 2):
        with pytest.raises(UsageError, match="trained on other data.*another output folder"):
            train(DATASETS[kind](1), epochs)
    assert Path("out/snapshot.pt").read_bytes() == before
    assert len(train(DATASETS[kind](0), epochs=2)) == 6


class Transformed:
    def __init__(self, transform, label_seed=0):
        self.inputs, self.labels = tensors(0, label_seed)
        self.transform = transform

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return self.transform(self.inputs[index]), self.labels[index]


def test_augmentation_from_the_global_rngs_is_the_same_data():
    for epochs in (1, 2):
        log = train(Transformed(lambda row: row * torch.rand(50) + random.random()), epochs)
    assert len(log) == 6


def test_augmentation_from_a_private_rng_is_ignored_but_the_labels_are_not():
    def flipping(seed, label_seed=0):
        rng = random.Random(seed)
        return Transformed(lambda row: row.flip(0) if rng.random() < 0.5 else row, label_seed)

    for epochs in range(1, 6):
        assert len(train(flipping(seed=epochs), epochs)) == 3 * epochs
    with pytest.raises(UsageError, match="other data"):
        train(flipping(seed=0, label_seed=1), epochs=6)


def test_rounding_a_repaired_sample_and_a_new_location_are_the_same_data():
    def dataset(folder, error):
        Path(folder).touch()
        return [(row + error, folder) for row in tensors(0)[0]]

    train(dataset("here", 0), epochs=1)
    moved = dataset("somewhere else", 1e-3)
    moved[0] = torch.zeros(50), "here"
    assert len(train(moved, epochs=2)) == 6


def test_a_dataset_that_on_epoch_changes_resumes_as_built_or_as_left():
    def grow(dataset):
        return lambda *_: dataset.inputs.mul_(2)

    dataset = Transformed(torch.clone)
    train(dataset, epochs=1, on_epoch=grow(dataset))
    assert len(train(dataset, epochs=2, on_epoch=grow(dataset))) == 6
    assert len(train(Transformed(torch.clone), epochs=3)) == 9


def test_with_workers_the_rank_itself_loads_no_sample():
    """Otherwise a file that the dataset opens lazily would be shared by all forked workers."""

    def only_in_a_worker(row):
        assert get_worker_info() is not None, f"process {os.getpid()} is not a worker"
        return row

    for epochs in (1, 2):
        log = train(Transformed(only_in_a_worker), epochs, num_workers=2)
    assert len(log) == 6
