import torch
import torch.distributed as dist


def loss_for_backward(token_losses):
    count = torch.tensor(len(token_losses))
    dist.all_reduce(count)
    return token_losses.sum() * dist.get_world_size() / count
