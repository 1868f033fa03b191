import torch
import torch.distributed as dist


def replicas_agree(model):
    minimum = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    maximum = minimum.clone()
    dist.all_reduce(minimum, op=dist.ReduceOp.MIN)
    dist.all_reduce(maximum, op=dist.ReduceOp.MAX)
    # A weight is the same on all ranks exactly when its minimum equals its maximum.
    return torch.equal(minimum, maximum)
