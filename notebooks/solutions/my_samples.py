import torch
import torch.distributed as dist


def my_samples(count, epoch):
    generator = torch.Generator().manual_seed(epoch)  # The same seed on every rank.
    order = torch.randperm(count, generator=generator)
    return order[dist.get_rank() :: dist.get_world_size()]
