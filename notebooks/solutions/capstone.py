"""Tell three spirals apart, on many ranks: torchrun --nproc-per-node=2 spirals.py CHECKPOINT"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

EPOCHS = 12
BATCH_SIZE = 64


def make_data():
    generator = torch.Generator().manual_seed(1)
    labels = torch.arange(768) % 3
    radius = torch.rand(768, generator=generator)
    angle = 3 * radius + 2.094 * labels + 0.15 * torch.randn(768, generator=generator)
    return TensorDataset(4 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), labels)


def make_model_and_optimizer():
    torch.manual_seed(2)
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 3))
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.8)


def train(checkpoint, device):
    model, optimizer = make_model_and_optimizer()
    model = DistributedDataParallel(model.to(device))
    data = make_data()
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=BATCH_SIZE // dist.get_world_size(), sampler=sampler)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for points, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(points.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")
    if dist.get_rank() == 0:
        torch.save(model.module.state_dict(), checkpoint)


def main(checkpoint):
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(checkpoint, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
