import torch
import torch.distributed as dist


def pass_along(chunk):
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    received = torch.empty_like(chunk)
    # A blocking send() would deadlock: every rank would wait in it, and none would reach recv().
    request = dist.isend(chunk, dst=(rank + 1) % world_size)
    dist.recv(received, src=(rank - 1) % world_size)
    request.wait()
    return received
