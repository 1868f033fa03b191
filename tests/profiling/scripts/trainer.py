"""A step-based Trainer with no DataLoader. The first argument plants a bottleneck."""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

planted = sys.argv[1]


def pause_if(is_planted):
    if is_planted:
        time.sleep(0.15)


def slow_network(group, bucket):
    def arrive(future):
        time.sleep(0.15)
        return future.value()[0] / dist.get_world_size()

    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(arrive)


class Trainer:
    def __init__(self):
        self.rank = dist.get_rank()
        self.model = DistributedDataParallel(nn.Linear(8, 1))
        if planted == "communication-bound":
            self.model.register_comm_hook(None, slow_network)
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def get_batch(self):
        pause_if(planted == "input-bound")
        return torch.randn(4, 8), torch.randn(4, 1)

    def log(self):
        pause_if(planted == "between-steps" and self.rank == 0)

    def collect_garbage(self):
        pause_if(planted == "straggler" and self.rank == 1)

    def train_step(self, inputs, targets):
        self.optimizer.zero_grad()
        loss = nn.functional.mse_loss(self.model(inputs), targets)
        loss.backward()  # communication-bound
        self.optimizer.step()

    def fit(self):
        while True:
            inputs, targets = self.get_batch()  # input-bound
            self.train_step(inputs, targets)
            self.log()  # between-steps
            self.collect_garbage()  # straggler


if __name__ == "__main__":
    dist.init_process_group("gloo")
    Trainer().fit()
