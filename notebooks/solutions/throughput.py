import torch
import torch.distributed as dist


def throughput(my_samples, my_seconds):
    samples, seconds = torch.tensor(my_samples), torch.tensor(my_seconds)
    dist.all_reduce(samples)
    dist.all_reduce(seconds, op=dist.ReduceOp.MAX)
    return (samples / seconds).item()
