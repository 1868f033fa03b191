"""A language model in a Trainer class. Batches are dicts, and the model returns its own loss."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

WORDS = 50
TRAINING_TEXTS = 256
VALIDATION_TEXTS = 48  # Divisible by the world size, so the sampler adds no padding.


class Texts(Dataset):
    """Samples are generated on demand, so that a huge dataset costs nothing."""

    def __init__(self, first, count):
        self.first, self.count = first, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(self.first + index)
        text = torch.randint(WORDS, (13,), generator=generator)
        tokens, targets = text[:-1], text[1:].clone()
        return {"tokens": tokens, "targets": targets}


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 16)
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(16, WORDS)

    def forward(self, tokens, targets):
        logits = self.head(self.dropout(self.embedding(tokens)))
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())}


class Trainer:
    def __init__(self):
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(self.device)
        torch.manual_seed(100 + self.rank)
        self.model = DistributedDataParallel(LanguageModel().to(self.device))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, gamma=0.95)
        texts = Texts(first=1000, count=TRAINING_TEXTS)
        self.sampler = DistributedSampler(texts, seed=7)
        self.loader = DataLoader(texts, batch_size=8, sampler=self.sampler)

    def to_device(self, batch):
        return {name: value.to(self.device, non_blocking=True) for name, value in batch.items()}

    def step(self, batch):
        loss = self.model(**batch)["loss"]
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def log(self, name, value):
        dist.all_reduce(value)
        if dist.get_rank() == 0:
            print(f"{name}: {value.item() / self.size:.3f}")

    @torch.no_grad()
    def validate(self):
        self.model.eval()
        held_out = Texts(first=0, count=VALIDATION_TEXTS)
        loader = DataLoader(held_out, 4, sampler=DistributedSampler(held_out, shuffle=False))
        losses = [self.model(**self.to_device(batch))["loss"] for batch in loader]
        self.log("Validation loss", torch.stack(losses).mean())

    def save(self, epoch):
        snapshot = {"epoch": epoch, "optimizer": self.optimizer.state_dict()}
        snapshot["model"] = self.model.module.state_dict()
        torch.save(snapshot, "snapshot.pt")

    def fit(self, epochs):
        for epoch in range(epochs):
            self.model.train()
            self.sampler.set_epoch(epoch)
            for batch in self.loader:
                last_loss = self.step(self.to_device(batch))
            self.log("Training loss", last_loss)
            self.validate()
            if self.rank == 0:
                self.save(epoch)


if __name__ == "__main__":
    dist.init_process_group(backend="nccl")
    Trainer().fit(epochs=2)
    dist.destroy_process_group()
