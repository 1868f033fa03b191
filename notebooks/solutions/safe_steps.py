import torch
import torch.distributed as dist


def safe_steps(my_batches):
    fewest = torch.tensor(my_batches)
    dist.all_reduce(fewest, op=dist.ReduceOp.MIN)
    return fewest.item()
