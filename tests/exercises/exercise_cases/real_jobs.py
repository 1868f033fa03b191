"""Lessons 06 and 07: an alternative answer to each exercise, and edits of its solution."""

import torch
import torch.distributed as dist


def where_to_resume(steps_done, steps_per_epoch):
    epoch = 0
    while steps_done >= steps_per_epoch:
        epoch += 1
        steps_done -= steps_per_epoch
    return [epoch, steps_done]


def agree_to_stop(signalled):
    keep_going = torch.tensor([0.0 if signalled else 1.0])
    dist.all_reduce(keep_going, op=dist.ReduceOp.PRODUCT)
    return keep_going == 0


def my_shards(shards, worker, workers):
    reader = dist.get_rank() * workers + worker
    readers = dist.get_world_size() * workers
    for index, shard in enumerate(shards):
        if index * readers // len(shards) == reader:
            yield shard


def safe_steps(batch_count):
    counts = [torch.zeros(1) for _ in range(dist.get_world_size())]
    dist.all_gather(counts, torch.tensor([float(batch_count)]))
    return min(counts)


SIZE = "dist.get_world_size()"
RANK_SLICE = f"[dist.get_rank() :: {SIZE}]"
RESUME = "divmod(steps_done, steps_per_epoch)"
MISTAKES = {
    "where_to_resume": [
        ("divmod(steps_done,", "divmod(steps_done - 1,", "last batch twice"),
        ("divmod(steps_done,", "divmod(steps_done + 1,", "skip a batch"),
        (RESUME, "steps_done // steps_per_epoch, 0", "repeat 8"),
        (RESUME, "divmod(steps_done, 16)", "After 100 steps, with 7 steps per epoch"),
        (RESUME, f"{RESUME}[::-1]", "wrong order"),
        (RESUME, "steps_done // steps_per_epoch", "Return two numbers"),
    ],
    "agree_to_stop": [
        ("dist.all_reduce(signals)", "", "only [2] would stop"),
        ("> 0", "== 3", "[2] received a signal, but no rank stops"),
        ("> 0", "== 1", "[0, 2] received a signal, but no rank stops"),
        ("> 0", ">= 0", "no rank received a signal"),
        ("dist.all_reduce(signals)", "dist.broadcast(signals, 2)", "[0] received a signal"),
        ("signals.item() > 0", "True if signals else None", "Return True or False"),
        # torch raises NotImplementedError here, as an unedited stub does.
        ("signals.item() > 0", "signals.bool().softmax(0)", "Your code failed"),
    ],
    "my_shards": [
        ("[worker::workers]", "", "Split by worker"),
        (RANK_SLICE, "", "Split by rank"),
        (SIZE, "3", "4 workers per rank, shard-02.tar is read 0 times"),
        ("::workers", "::2", "is read 2 times"),
        (RANK_SLICE, f"[: len(shards) // 6 * 6]{RANK_SLICE}", "shard-54.tar is read 0 times"),
        ("[worker::workers]", " if dist.get_rank() + worker == 0 else []", "would be idle"),
        (
            "return rank_shards[worker::workers]",
            f"size = -(-len(shards) // ({SIZE} * workers))\n"
            "    return shards[(dist.get_rank() * workers + worker) * size :][:size]",
            "With 7 shards, 2 ranks and 3 workers per rank, some worker gets no shard",
        ),
        ("return rank_shards", "return range(len(shards))", "is not a shard"),
    ],
    "safe_steps": [
        ("MIN", "MAX", "You took the maximum"),
        ("MIN", "SUM", "the sum"),
        ("dist.all_reduce(steps, op=dist.ReduceOp.MIN)", "", "its own number of steps"),
        ("all_reduce(steps, op=dist.ReduceOp.MIN)", "broadcast(steps, 1)", "[300, 900, 299]"),
    ],
}
