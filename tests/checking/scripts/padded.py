"""Texts of unequal lengths, which a collate_fn pads. The loss is the mean over all tokens."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

WORDS = 20
ACCUMULATE = 1


def collate(texts):
    tokens = pad_sequence([text[:-1] for text in texts], batch_first=True)
    targets = pad_sequence([text[1:] for text in texts], batch_first=True, padding_value=-100)
    return tokens, targets


def compute_loss(logits, targets):
    count = (targets != -100).sum()
    dist.all_reduce(count)
    return cross_entropy(logits, targets, reduction="sum") * dist.get_world_size() / count


dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
texts = [torch.randint(WORDS, (3 + index,)) for index in range(32)]
loader = DataLoader(texts, 4, sampler=DistributedSampler(texts), collate_fn=collate)

torch.seed()  # The weights differ from run to run.
model = nn.Sequential(nn.Embedding(WORDS, 8), nn.Dropout(0.2), nn.Linear(8, WORDS))
ddp_model = DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for number, (tokens, targets) in enumerate(loader, start=1):
    ddp_model.require_backward_grad_sync = number % ACCUMULATE == 0
    loss = compute_loss(ddp_model(tokens).flatten(0, 1), targets.flatten())
    (loss / ACCUMULATE).backward()
    if number % ACCUMULATE == 0:
        nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.01)
        optimizer.step()
        optimizer.zero_grad()
dist.destroy_process_group()
