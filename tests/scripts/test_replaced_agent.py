"""Replacing a lost node under the c10d rendezvous, as docs/troubleshooting.md describes."""

from pathlib import Path

import psutil
import pytest

from ddp_tutorial.launching.shell import Job, free_port

SCRIPT = """
import os, time, torch.distributed as dist
from ddp_tutorial import process_group

is_first_attempt = not os.path.exists("replaced")
with process_group(device="cpu", timeout=120) as world:
    world.print("joined" if is_first_attempt else "joined again")
    while is_first_attempt:
        dist.barrier()
        time.sleep(0.1)
"""


@pytest.mark.slow
def test_a_new_agent_rejoins_if_the_store_is_not_shared():
    Path("work.py").write_text(SCRIPT)
    agent = (
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --nnodes=2 --max-restarts=3 "
        f"--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{free_port()} --local-addr=127.0.0.1 "
    )
    with Job() as job:
        job.start(f"{agent} --rdzv-conf=is_host=1,keep_alive_interval=3 work.py")
        lost_agent = job.start(f"{agent} --rdzv-conf=is_host=0,keep_alive_interval=3 work.py")
        job.wait_for(r"(?s)joined.*joined")
        Path("replaced").touch()
        job.stopped.append(lost_agent)
        agent_process = psutil.Process(lost_agent.pid)
        for process in [agent_process, *agent_process.children()]:
            process.kill()
        job.start(f"{agent} --rdzv-conf=is_host=0,keep_alive_interval=3 work.py")
        job.finish(timeout=300)
    assert job.output.count("joined again") == 2
