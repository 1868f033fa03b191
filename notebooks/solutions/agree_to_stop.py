import torch
import torch.distributed as dist


def agree_to_stop(signalled):
    signals = torch.tensor(int(signalled))
    dist.all_reduce(signals)
    return signals.item() > 0
