"""Two models, two wrappers and two optimizers."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import softplus
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler


def wrapped_network(inputs, outputs):
    network = nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Linear(16, outputs))
    return DistributedDataParallel(network.cuda())


def main():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.manual_seed(0)
    points = 2 + torch.randn(256, 6)
    torch.manual_seed(1 + dist.get_rank())
    generator, critic = wrapped_network(4, 6), wrapped_network(6, 1)
    generator_optimizer = torch.optim.Adam(generator.parameters(), lr=0.001)
    critic_optimizer = torch.optim.Adam(critic.parameters(), lr=0.002)
    sampler = DistributedSampler(points)
    loader = DataLoader(points, batch_size=16, sampler=sampler)

    for epoch in range(2):
        sampler.set_epoch(epoch)
        for real in loader:
            fake = generator(torch.randn(len(real), 4, device="cuda"))

            critic_optimizer.zero_grad()
            loss = softplus(-critic(real.cuda())).mean() + softplus(critic(fake.detach())).mean()
            loss.backward()
            critic_optimizer.step()

            generator_optimizer.zero_grad()
            # Bypass DDP: the critic's gradients from this pass are discarded anyway.
            softplus(-critic.module(fake)).mean().backward()
            generator_optimizer.step()

    if dist.get_rank() == 0:
        torch.save(generator.module.state_dict(), "generator.pt")


if __name__ == "__main__":
    dist.init_process_group("nccl")
    main()
    dist.destroy_process_group()
