import torch
import torch.distributed as dist


def my_slice_of_the_mean(gradient):
    chunks = list(gradient.chunk(dist.get_world_size()))
    my_slice = torch.empty_like(chunks[0])
    dist.reduce_scatter(my_slice, chunks)
    return my_slice / dist.get_world_size()
