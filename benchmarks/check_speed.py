"""Checking train_ddp.py, compared with one epoch of it under torchrun on as many ranks.

python benchmarks/check_speed.py [ROUNDS]

Both are whole commands, from a cold start, as a user would type them.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TEMPLATE = str(Path(__file__).parents[1] / "scripts/templates/train_ddp.py")
TORCHRUN = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=4"]
CONTENDERS = {
    "`ddp-tutorial check`": (["ddp_tutorial", "check", TEMPLATE], "no finding"),
    "torchrun, one epoch": ([*TORCHRUN, TEMPLATE, "--epochs=1"], "Test accuracy"),
}


def seconds_for(words, expected):
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", *words], cwd=folder, capture_output=True, text=True, check=True
        )
        assert expected in done.stdout, done.stdout
        return time.perf_counter() - start


def main(rounds=5):
    times = {name: [] for name in CONTENDERS}
    for _ in range(rounds):
        for name, contender in CONTENDERS.items():
            times[name].append(seconds_for(*contender))
    print("| Command | Seconds |\n|---|---|")
    for name, own in times.items():
        print(f"| {name} | {statistics.median(own):.1f} ({min(own):.1f} to {max(own):.1f}) |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
