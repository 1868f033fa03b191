"""A script that starts its own processes, one for each GPU."""

import os

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler


def train(gpu):
    torch.cuda.set_device(gpu)
    torch.manual_seed(0)
    pairs = [(point, point.sum(dim=0, keepdim=True)) for point in torch.randn(128, 8)]
    loader = DataLoader(pairs, batch_size=16, sampler=DistributedSampler(pairs))
    model = DistributedDataParallel(nn.Linear(8, 1).to(gpu), device_ids=[gpu])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for points, sums in loader:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(points.to(gpu)), sums.to(gpu)).backward()
            optimizer.step()
    if dist.get_rank() == 0:
        torch.save(model.module.state_dict(), "model.pt")


def worker(rank, size):
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    os.environ["MASTER_PORT"] = "12355"
    dist.init_process_group("nccl", rank=rank, world_size=size)
    train(gpu=rank)
    dist.destroy_process_group()


if __name__ == "__main__":
    gpus = torch.cuda.device_count()
    mp.spawn(worker, args=(gpus,), nprocs=gpus)
