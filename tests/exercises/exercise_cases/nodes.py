"""Lesson 05: an alternative answer to each exercise, and edits of its solution."""

import itertools
import os

import torch.distributed as dist


def my_duties():
    rank = dist.get_rank()
    node = int(os.getenv("GROUP_RANK"))
    gpu = rank - node * int(os.getenv("LOCAL_WORLD_SIZE"))
    return [gpu, rank == dist.get_world_size() - 1]  # Any one rank may save.


def rank_variables(node, local_rank, nodes, ranks_per_node):
    layout = list(itertools.product(range(nodes), range(ranks_per_node)))
    return {
        "GROUP_RANK": str(node),
        "LOCAL_RANK": str(local_rank),
        "RANK": str(layout.index((node, local_rank))),
        "WORLD_SIZE": str(len(layout)),
    }


MISTAKES = {
    "my_duties": [
        ('"LOCAL_RANK"', '"RANK"', "GPUs 2 and 3"),
        ('"RANK"', '"LOCAL_RANK"', "every node"),
        ('["LOCAL_RANK"])', '["RANK"]) % 2', "--nnodes=1 and --nproc-per-node=4"),
        ('int(os.environ["RANK"])', 'os.environ["RANK"]', "no rank saves"),
        ('int(os.environ["LOCAL_RANK"])', 'os.environ["LOCAL_RANK"]', "GPU index as an int"),
        ("gpu, should_save", "should_save, gpu", "wrong order"),
        ("== 0", ">= 0", "exactly one rank should save"),
    ],
    "rank_variables": [
        ("nodes * ranks_per_node", "nodes", "not nodes"),
        ("nodes * ranks_per_node", "6", "WORLD_SIZE is 8"),
        ("node * ranks_per_node +", "node +", "once each"),
        ("node * ranks_per_node +", "node * 2 +", "0 to 7, once each"),
        ("node * ranks_per_node + local_rank", "local_rank * nodes + node", "node 0's ranks first"),
        ("+ local_rank", "+ local_rank + 0.5", "RANK is 0.5"),
        ('"LOCAL_RANK": local_rank', '"LOCAL_RANK": node', "start at 0 on each node"),
        ('"LOCAL_RANK"', '"local_rank"', "has no LOCAL_RANK"),
    ],
}
