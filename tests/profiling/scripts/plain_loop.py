"""A plain loop with a DataLoader. The first argument plants a bottleneck or a fault."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

planted = sys.argv[1]
options = dict(word.split("=") for word in sys.argv[2:])
micro_batches = int(options.get("--accumulate", 1))
workers = int(options.get("--workers", 0))
BATCH_SIZE = 4


def pause_if(is_planted, seconds=0.15):
    if is_planted:
        time.sleep(seconds)


class Points(Dataset):
    def __len__(self):
        return 2 * BATCH_SIZE * int(options.get("--batches", 10_000))

    def __getitem__(self, index):
        pause_if(planted == "input-bound", 0.04)
        return torch.randn(8), index % 2


class Model(nn.Linear):
    def forward(self, inputs):
        pause_if(planted == "straggler" and rank == 1)
        return super().forward(inputs)


def slow_network(group, bucket):
    """The result arrives late, and meanwhile the backward pass is free to go on."""

    def arrive(future):
        time.sleep(0.15)
        return future.value()

    return allreduce_hook(group, bucket).then(arrive)


def train():
    model = DistributedDataParallel(Model(8, 2))
    if planted == "communication-bound":
        model.register_comm_hook(None, slow_network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sampler = DistributedSampler(Points())
    loader = DataLoader(Points(), BATCH_SIZE, sampler=sampler, num_workers=workers)  # input-bound
    for batch, (inputs, labels) in enumerate(loader, start=1):
        is_update = batch % micro_batches == 0
        skips_sync = options.get("--no-sync") and not is_update
        with model.no_sync() if skips_sync else contextlib.nullcontext():
            logits = model(inputs)  # straggler
            loss = nn.functional.cross_entropy(logits, labels)
            loss.backward()  # communication-bound
        if is_update and planted != "no-step":
            optimizer.step()
        if is_update:
            optimizer.zero_grad()
        pause_if(planted == "between-steps")  # between-steps
        if batch == 2:
            save(model)
            inject_fault()


def save(model):
    if rank == 0:
        torch.save(model.state_dict(), "model.pt")
        Path("checkpoints").mkdir()
        torch.save(model.state_dict(), "checkpoints/latest.pt")


def inject_fault():
    if rank == 1 and planted == "crash":
        raise ValueError("a planted bug")
    if rank == 1 and planted == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if planted == "hang":
        time.sleep(600)  # hang


dist.init_process_group("gloo")
rank = dist.get_rank()
try:
    train()
finally:
    dist.destroy_process_group()
