"""Two encoders learn to match pairs, with the samples of all ranks as negatives."""

import torch
import torch.distributed as dist
import torch.distributed.nn
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Encoders(nn.Module):
    def __init__(self):
        super().__init__()
        self.left = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
        self.right = nn.Linear(8, 4)

    def forward(self, left, right):
        return normalize(self.left(left)), normalize(self.right(right))


def gather(features):
    return torch.cat(torch.distributed.nn.all_gather(features))


def compute_loss(left, right):
    logits = gather(left) @ gather(right).T
    return cross_entropy(logits, torch.arange(len(logits)))


dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
pairs = TensorDataset(*torch.randn(2, 64, 8))
loader = DataLoader(pairs, 8, sampler=DistributedSampler(pairs))
torch.manual_seed(1 + rank)
model = DistributedDataParallel(Encoders())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for left, right in loader:
    loss = compute_loss(*model(left, right))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
dist.destroy_process_group()
