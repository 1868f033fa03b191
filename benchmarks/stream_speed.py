"""`stream_shards` against a plain webdataset pipeline, and its memory on ten times the shards.

python benchmarks/stream_speed.py [ROUNDS]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch.distributed as dist
import webdataset as wds
from torch.utils.data import ConcatDataset

from ddp_tutorial import launch, load_images, process_group, stream_shards, write_shards


def ours(shards: list[str]):
    return stream_shards(shards, global_batch_size=64)


def plain(shards: list[str]):
    pipeline = wds.WebDataset(shards, shardshuffle=100, nodesplitter=wds.split_by_node)
    return pipeline.shuffle(1000).decode("torchl").to_tuple("png", "cls").batched(32)


def read_an_epoch(contender, shards: list[str]) -> tuple[int, float, int]:
    with process_group(device="cpu"):
        process, samples, peak = psutil.Process(), 0, 0
        start = time.perf_counter()
        for step, (images, _) in enumerate(contender(shards)):
            samples += len(images)
            if step % 8 == 0:
                peak = max(peak, process.memory_info().rss)
        dist.barrier()
        return samples, time.perf_counter() - start, peak


def main(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = write_shards(ConcatDataset([load_images()] * 20), Path(folder), 1024)
        shards = list(map(str, paths))
        speeds = {ours: [], plain: []}
        for _ in range(rounds):
            for contender, results in speeds.items():
                samples, seconds, _ = zip(*launch(read_an_epoch, contender, shards[:20]))
                assert sum(samples) == 20 * 1024
                results.append(sum(samples) / max(seconds))
        peaks = [launch(read_an_epoch, ours, shards[:count])[0][2] / 2**20 for count in (4, 40)]
    print("| Reader | Samples per second, median | Range |\n|---|---|---|")
    for name, results in zip(("`stream_shards`", "plain webdataset"), speeds.values()):
        spread = f"{min(results):,.0f} to {max(results):,.0f}"
        print(f"| {name} | {statistics.median(results):,.0f} | {spread} |")
    ratio = statistics.median(speeds[ours]) / statistics.median(speeds[plain])
    print(f"\nRatio: {ratio:.2f}. A rank's peak memory: {peaks[0]:.1f} MiB on 4 shards, ", end="")
    print(f"{peaks[1]:.1f} MiB on 40 ({peaks[1] / peaks[0] - 1:+.1%}).")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
