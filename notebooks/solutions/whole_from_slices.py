import torch
import torch.distributed as dist


def whole_from_slices(my_slice):
    slices = [torch.empty_like(my_slice) for _ in range(dist.get_world_size())]
    dist.all_gather(slices, my_slice)
    return torch.cat(slices)
