"""Accelerate wraps the model, the optimizer and the slow loader, and accumulates gradients."""

import time

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, default_collate


def slow_collate(samples):
    time.sleep(0.1)
    return default_collate(samples)


accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = DataLoader(torch.randn(4000, 8), batch_size=4, collate_fn=slow_collate)  # input-bound
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for inputs in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(inputs).square().mean())
        optimizer.step()
        optimizer.zero_grad()
