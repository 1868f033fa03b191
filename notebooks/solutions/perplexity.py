import math

import torch
import torch.distributed as dist


def perplexity(token_losses):
    totals = torch.tensor([token_losses.sum().item(), len(token_losses)], dtype=torch.float64)
    dist.all_reduce(totals)
    loss_sum, tokens = totals.tolist()
    return math.exp(loss_sum / tokens)
