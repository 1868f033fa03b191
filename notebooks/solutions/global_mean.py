import torch
import torch.distributed as dist


def global_mean(values):
    total = values.sum()
    count = torch.tensor(len(values))
    dist.all_reduce(total)
    dist.all_reduce(count)
    return total / count
