import torch.distributed as dist


def my_shards(shards, worker, workers):
    rank_shards = shards[dist.get_rank() :: dist.get_world_size()]
    return rank_shards[worker::workers]
