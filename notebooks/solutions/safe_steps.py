import torch
import torch.distributed as dist


def safe_steps(batch_count):
    fewest = torch.tensor(batch_count)
    dist.all_reduce(fewest, op=dist.ReduceOp.MIN)
    return fewest.item()
