import torch
import torch.distributed as dist


def swap(mine):
    peer = 1 - dist.get_rank()
    received = torch.empty_like(mine)
    request = dist.isend(mine, dst=peer)  # This returns at once, so both ranks reach recv().
    dist.recv(received, src=peer)
    request.wait()
    return received
