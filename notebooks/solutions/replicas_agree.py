import torch
import torch.distributed as dist


def replicas_agree(model):
    lowest = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    highest = lowest.clone()
    dist.all_reduce(lowest, op=dist.ReduceOp.MIN)
    dist.all_reduce(highest, op=dist.ReduceOp.MAX)
    return torch.equal(lowest, highest)
