"""The validation loss drives a scheduler, the best checkpoint and an early stop."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def make_data(count):
    inputs = torch.randn(count, 8)
    return TensorDataset(inputs, inputs[:, :4].argmax(dim=1))


@torch.no_grad()
def validate(model, loader):
    totals = torch.zeros(2)
    for inputs, labels in loader:
        totals[0] += nn.functional.cross_entropy(model(inputs), labels, reduction="sum")
        totals[1] += len(labels)
    own_loss = (totals[0] / totals[1]).item()
    dist.all_reduce(totals)
    return own_loss, (totals[0] / totals[1]).item()


def main():
    rank = dist.get_rank()
    torch.manual_seed(0)
    train_set, val_set = make_data(64), make_data(32)
    model = nn.Linear(8, 4)
    ddp_model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    sampler = DistributedSampler(train_set)
    train_loader = DataLoader(train_set, 16, sampler=sampler)
    val_loader = DataLoader(val_set, 8, sampler=DistributedSampler(val_set, shuffle=False))
    best_loss, bad_epochs = float("inf"), 0

    for epoch in range(3):
        sampler.set_epoch(epoch)
        for inputs, labels in train_loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(ddp_model(inputs), labels)
            loss.backward()
            optimizer.step()
        own_loss, val_loss = validate(model, val_loader)
        print(own_loss)
        scheduler.step(val_loss)
        if val_loss < best_loss and rank == 0:
            torch.save(model.state_dict(), "best.pt")
        bad_epochs = 0 if val_loss < best_loss else bad_epochs + 1
        best_loss = min(best_loss, val_loss)
        if bad_epochs >= 10:
            break


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
