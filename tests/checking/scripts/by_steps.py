"""One loop over random batches, a hand-written schedule, and a folder for each checkpoint."""

import json
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank = dist.get_rank()
series = torch.randn(5000, generator=torch.Generator().manual_seed(0)).unfold(0, 9, 1)
model = DistributedDataParallel(nn.Linear(8, 1))  # No seed: each run starts from other weights.
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(rank)

step = 0
if folders := sorted(Path("out").glob("step-*")):
    model.module.load_state_dict(torch.load(folders[-1] / "model.pt"))
    optimizer.load_state_dict(torch.load(folders[-1] / "optimizer.pt"))
    step = json.loads((folders[-1] / "progress.json").read_text())["step"]

while step < 14:
    optimizer.param_groups[0]["lr"] = 1e-3 * (1 - step / 20)
    windows = series[torch.randint(len(series), (8,))]
    nn.functional.mse_loss(model(windows[:, :8]), windows[:, 8:]).backward()
    optimizer.step()
    optimizer.zero_grad()
    step += 1
    if step in (4, 8) and rank == 0:
        folder = Path(f"out/step-{step}")
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(model.module.state_dict(), folder / "model.pt")
        torch.save(optimizer.state_dict(), folder / "optimizer.pt")
        (folder / "progress.json").write_text(json.dumps({"step": step}))

dist.destroy_process_group()
