import torch
import torch.distributed as dist


def loss_weights(label_counts):
    total = torch.tensor(sum(label_counts))
    dist.all_reduce(total)
    # The count turns a mean back into a sum, and the world size undoes DDP's averaging.
    return [count * dist.get_world_size() / total.item() for count in label_counts]
