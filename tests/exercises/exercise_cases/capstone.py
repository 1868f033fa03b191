"""A second correct solution to the capstone, without DDP, a sampler or a DataLoader."""

import sys

import torch
import torch.distributed as dist
from torch import nn

EPOCHS = 12
BATCH_SIZE = 64


def make_data():
    generator = torch.Generator().manual_seed(1)
    labels = torch.arange(768) % 3
    radius = torch.rand(768, generator=generator)
    angle = 3 * radius + 2.094 * labels + 0.15 * torch.randn(768, generator=generator)
    return 4 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), labels


def main(checkpoint):
    torch.manual_seed(2)
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.8)
    points, labels = make_data()
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    for _ in range(EPOCHS):
        order = torch.randperm(len(points))
        dist.broadcast(order, src=0)
        for batch in order.split(BATCH_SIZE):
            local_batch = batch.chunk(size)[rank]
            total = nn.functional.cross_entropy(
                model(points[local_batch]), labels[local_batch], reduction="sum"
            )
            (total / BATCH_SIZE).backward()
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad)
            optimizer.step()
            optimizer.zero_grad()
    if rank == size - 1:
        torch.save(model.state_dict(), checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
