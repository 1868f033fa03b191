import torch
import torch.distributed as dist


def safe_steps(batch_count):
    steps = torch.tensor(batch_count)
    dist.all_reduce(steps, op=dist.ReduceOp.MIN)
    return steps.item()
