import torch
import torch.distributed as dist


def swap(mine):
    other, theirs = 1 - dist.get_rank(), torch.empty_like(mine)
    sending = dist.isend(mine, dst=other)
    dist.recv(theirs, src=other)
    sending.wait()
    return theirs
