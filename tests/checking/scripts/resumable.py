"""Saves after every epoch, and resumes by itself."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
rank = dist.get_rank()

inputs = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
dataset = TensorDataset(inputs, inputs[:, :4].argmax(dim=1))
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, 8, sampler=sampler)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
ddp_model = DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=5, gamma=0.5)


def save(next_epoch):
    state = {"model": model.state_dict(), "epoch": next_epoch}
    state["optimizer"] = optimizer.state_dict()
    state["scheduler"] = scheduler.state_dict()
    if rank == 0:
        torch.save(state, "last.tmp")
        os.replace("last.tmp", "last.pt")


first_epoch = 0
if os.path.exists("last.pt"):
    saved = torch.load("last.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    scheduler.load_state_dict(saved["scheduler"])
    first_epoch = saved["epoch"]

for epoch in range(first_epoch, 3):
    sampler.set_epoch(epoch)
    for images, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(ddp_model(images), labels).backward()
        optimizer.step()
    scheduler.step()
    save(epoch + 1)

dist.destroy_process_group()
