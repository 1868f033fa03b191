"""A smoke test for a new cluster: start a process group, and run one all-reduce."""

import os
import socket

import torch
import torch.distributed as dist

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
total = torch.ones(1, device=device)
dist.all_reduce(total)
print(f"Rank {dist.get_rank()} on {socket.gethostname()} counts {total.item():.0f} ranks\n", end="")
dist.destroy_process_group()
