import torch
import torch.distributed as dist


def my_slice_of_the_mean(gradient):
    chunks = list(gradient.chunk(dist.get_world_size()))
    mine = torch.empty_like(chunks[0])
    dist.reduce_scatter(mine, chunks)
    return mine / dist.get_world_size()
