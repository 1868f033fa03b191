import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler


def batches_for(dataset, global_batch, epochs):
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, global_batch // dist.get_world_size(), sampler=sampler)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        yield from loader
