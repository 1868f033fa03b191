"""The runs whose mid-epoch snapshots lie in `formats/v1-mid-epoch`, as commit de7db5c wrote them.

This file uses only what that commit offers, so that it can train with either version.
"""

import os
import random
import signal

import numpy as np
import torch
from torch import nn

from ddp_tutorial import fit, process_group, stream_shards

RANKS = 3
LAST_SAVED_STEP = 6


class Jittered:
    def __len__(self):
        return 30

    def __getitem__(self, index):
        noise = torch.rand(16) + np.random.randn() + random.random()
        return (noise + index % 3).view(1, 4, 4), index % 3


def jittered_image(sample):
    return torch.rand(1, 4, 4) + np.random.rand() + int(sample["cls"]), int(sample["cls"])


def stored_run(kind, shards, out, die_after_saving=False):
    with process_group(device="cpu"):
        torch.manual_seed(0)
        layers = nn.Flatten(), nn.Linear(16, 9), nn.BatchNorm1d(9), nn.Dropout(0.2), nn.Linear(9, 3)
        model = nn.Sequential(*layers)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
        data = Jittered()
        if kind == "stream":
            data = stream_shards(shards, global_batch_size=8, decode=jittered_image)

        def die(*_):
            if die_after_saving and scheduler.last_epoch == LAST_SAVED_STEP:
                os.kill(os.getpid(), signal.SIGKILL)

        optimizer.register_step_post_hook(die)
        options = {"epochs": 3, "global_batch_size": 8, "save_every_steps": 1, "out": out}
        log = fit(model, data, optimizer, scheduler=scheduler, **options)
        return model.state_dict(), [record["loss"] for record in log]
