import torch.distributed as dist


def one_goes_first(load):
    if dist.get_rank() > 0:
        dist.barrier()
    data = load()
    if dist.get_rank() == 0:
        dist.barrier()
    return data
