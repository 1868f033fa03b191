import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler


def batches_for(dataset, global_batch, epochs):
    sampler = DistributedSampler(dataset)
    local_batch = global_batch // dist.get_world_size()
    loader = DataLoader(dataset, batch_size=local_batch, sampler=sampler)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        yield from loader
