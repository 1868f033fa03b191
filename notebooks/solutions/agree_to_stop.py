import torch
import torch.distributed as dist


def agree_to_stop(signalled):
    votes = torch.tensor(int(signalled))
    dist.all_reduce(votes)
    return votes.item() > 0
