import torch.distributed as dist


def my_shards(shards, worker, workers):
    return shards[dist.get_rank() :: dist.get_world_size()][worker::workers]
