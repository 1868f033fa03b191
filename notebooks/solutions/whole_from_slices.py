import torch
import torch.distributed as dist


def whole_from_slices(my_slice):
    pieces = [torch.empty_like(my_slice) for _ in range(dist.get_world_size())]
    dist.all_gather(pieces, my_slice)
    return torch.cat(pieces)
