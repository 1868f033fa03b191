"""Starts two ranks of its own with mp.spawn. With --fork they start sooner."""

import os
import sys
import time
from functools import partial

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def train(rank, world_size):
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    dist.init_process_group("gloo", rank=rank, world_size=world_size)
    model = DistributedDataParallel(nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    while True:
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        time.sleep(0.15)  # between-steps


if __name__ == "__main__":
    launch = partial(mp.start_processes, start_method="fork") if "--fork" in sys.argv else mp.spawn
    launch(train, args=(2,), nprocs=2)
