import torch
import torch.distributed as dist


def loss_for_backward(token_losses):
    total_tokens = torch.tensor(len(token_losses))
    dist.all_reduce(total_tokens)
    # DDP will divide the gradient by the world size, so multiply by it to undo that.
    return token_losses.sum() * dist.get_world_size() / total_tokens
