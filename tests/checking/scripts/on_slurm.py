"""A convolutional network that srun starts. It has no dropout, so one seed is enough."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

BATCH = 16

rank = int(os.environ["SLURM_PROCID"])
size = int(os.environ["SLURM_NTASKS"])
local_rank = int(os.environ["SLURM_LOCALID"])
device = torch.device("cuda", local_rank)


def train():
    torch.manual_seed(0)
    data = torch.randn(256, 1, 6, 6)
    dataset = TensorDataset(data, data.mean(dim=(2, 3)))
    sampler = DistributedSampler(dataset, num_replicas=size, rank=rank, shuffle=True)
    loader = DataLoader(dataset, BATCH, sampler=sampler)

    features = nn.Sequential(nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU())
    network = nn.Sequential(features, nn.Flatten(), nn.Linear(64, 1)).to(device)
    model = DistributedDataParallel(network, device_ids=[device])
    weights = list(model.parameters())
    optimizer = torch.optim.SGD(weights, lr=0.01, momentum=0.9)
    criterion = nn.MSELoss()

    for epoch in range(2):
        sampler.set_epoch(epoch)
        for images, brightness in loader:
            loss = criterion(model(images.to(device)), brightness.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if rank == 0:
            with open(f"epoch-{epoch}.pth", "wb") as file:
                torch.save(network.state_dict(), file)


if __name__ == "__main__":
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", rank=rank, world_size=size)
    train()
    dist.destroy_process_group()
