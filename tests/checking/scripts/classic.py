"""The usual script: CUDA, DDP, a DistributedSampler, a save and an exact evaluation."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

BATCH = 16


def make_data(count):
    inputs = torch.randn(count, 8)
    return TensorDataset(inputs, inputs[:, :4].argmax(dim=1))


def train_epoch(model, loader, optimizer):
    model.train()
    for inputs, labels in loader:
        inputs, labels = inputs.cuda(), labels.cuda()
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()


@torch.no_grad()
def evaluate(model, dataset):
    model.eval()
    local_indices = range(dist.get_rank(), len(dataset), dist.get_world_size())
    counts = torch.zeros(2, device="cuda")
    for images, targets in DataLoader(dataset, BATCH, sampler=local_indices):
        counts[0] += (model(images.cuda()).argmax(dim=1) == targets.cuda()).sum()
        counts[1] += len(targets)
    dist.all_reduce(counts)
    return (counts[0] / counts[1]).item()


def main():
    rank, size = dist.get_rank(), dist.get_world_size()
    gpu = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(gpu)

    torch.manual_seed(0)
    train_set = make_data(512)
    test_set = make_data(50)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 4)).cuda()
    ddp_model = DistributedDataParallel(model, device_ids=[gpu])
    torch.manual_seed(1 + rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sampler = DistributedSampler(train_set, num_replicas=size, rank=rank)
    loader = DataLoader(train_set, BATCH, sampler=sampler, pin_memory=True)

    for epoch in range(2):
        sampler.set_epoch(epoch)
        train_epoch(ddp_model, loader, optimizer)

    if rank == 0:
        torch.save(model.state_dict(), "model.pt")
    print("Accuracy:", evaluate(model, test_set))


if __name__ == "__main__":
    dist.init_process_group("nccl")
    main()
    dist.destroy_process_group()
