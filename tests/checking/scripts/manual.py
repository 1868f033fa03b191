"""Data parallelism on the CPU with no DDP wrapper, no DataLoader and no sampler."""

import torch
import torch.distributed as dist
from torch import nn

BATCH = 16

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()

shared = torch.Generator().manual_seed(1234)
inputs = torch.randn(512, 8, generator=shared)
labels = inputs[:, :4].argmax(dim=1)

torch.manual_seed(rank)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
for weight in model.parameters():
    dist.broadcast(weight.data, src=0)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def average_gradients(weights):
    for weight in weights:
        dist.all_reduce(weight.grad)
        weight.grad /= size


for epoch in range(2):
    order = torch.randperm(len(inputs), generator=shared.manual_seed(epoch))
    for global_batch in order.split(BATCH * size):
        local_indices = global_batch[rank::size]
        loss = nn.functional.cross_entropy(model(inputs[local_indices]), labels[local_indices])
        model.zero_grad()
        loss.backward()
        average_gradients(model.parameters())
        optimizer.step()

if rank == 0:
    torch.save(model.state_dict(), "model.pt")
dist.destroy_process_group()
