import torch
import torch.distributed as dist


def my_samples(count, epoch):
    order = torch.randperm(count, generator=torch.Generator().manual_seed(epoch))
    return order[dist.get_rank() :: dist.get_world_size()]
