import torch
import torch.distributed as dist


def throughput(my_samples, my_seconds):
    samples = torch.tensor(my_samples)
    seconds = torch.tensor(my_seconds)
    dist.all_reduce(samples)
    dist.all_reduce(seconds, op=dist.ReduceOp.MAX)  # The job is as slow as its slowest rank.
    return (samples / seconds).item()
