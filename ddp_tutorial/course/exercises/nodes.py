"""Judges for lesson 05: a rank's place among several nodes."""

import os
from collections.abc import Callable

from ddp_tutorial.course.exercises.grading import compare, grader, on_one_rank, on_ranks, require
from ddp_tutorial.course.exercises.results import pair_from, rank_variables_from
from ddp_tutorial.world import World


def places(nodes: int, ranks_per_node: int) -> list[tuple[int, int]]:
    """Each rank's node and local rank, in rank order."""
    return [(node, local_rank) for node in range(nodes) for local_rank in range(ranks_per_node)]


@grader
def my_duties(answer: Callable) -> str:
    layouts = [(2, 2), (1, 4), (4, 1)]  # Nodes, and ranks on each.

    def duties(rank: int, nodes: int, ranks_per_node: int) -> list[float]:
        node, local_rank = places(nodes, ranks_per_node)[rank]
        os.environ["GROUP_RANK"] = str(node)
        os.environ["GROUP_WORLD_SIZE"] = str(nodes)
        os.environ["LOCAL_RANK"] = str(local_rank)
        os.environ["LOCAL_WORLD_SIZE"] = str(ranks_per_node)
        return pair_from(answer(), "two things: the GPU's number as an int, and True or False")

    def observe(world: World) -> list[list[float]]:
        return [duties(world.rank, *layout) for layout in layouts]

    by_layout = zip(*on_ranks(observe, ranks=4))
    for (nodes, ranks_per_node), ranks in zip(layouts, by_layout):
        job = f"On {nodes} × {ranks_per_node} ranks (nodes × ranks on each)"
        gpus = [gpu for gpu, _ in ranks]
        savers = [bool(saves) for _, saves in ranks]
        local_ranks = [local_rank for _, local_rank in places(nodes, ranks_per_node)]
        compare(
            gpus,
            local_ranks,
            ([0, 1, 2, 3], f"{job}, ranks 2 and 3 ask for GPUs 2 and 3, which their node lacks."),
            otherwise=f"{job}, the ranks chose the GPUs {gpus}. Each needs its own, on its node.",
        )
        if nodes > 1:
            require(
                savers != [local_rank == 0 for local_rank in local_ranks],
                "One rank on every node saves, all to the same file.",
            )
        require(any(savers), f"{job}, nobody saves. Variables are text, and '0' is not 0.")
        require(sum(savers) == 1, f"{job}, one rank alone should save, but they said {savers}.")
    return "The local rank picks the GPU, and the rank picks who saves."


@grader
def rank_variables(answer: Callable) -> str:
    layouts = [(3, 2), (2, 4), (1, 3), (5, 1)]  # Nodes, and ranks on each.

    def variables_of_all(nodes: int, ranks_per_node: int) -> list[dict[str, int]]:
        return [
            rank_variables_from(answer(node, local_rank, nodes, ranks_per_node))
            for node, local_rank in places(nodes, ranks_per_node)
        ]

    jobs = on_one_rank(lambda _: [variables_of_all(*layout) for layout in layouts])
    for (nodes, ranks_per_node), processes in zip(layouts, jobs):
        job = f"On {nodes} × {ranks_per_node} ranks (nodes × ranks on each)"
        size = len(processes)
        compare(
            [variables["WORLD_SIZE"] for variables in processes],
            [size] * size,
            ([nodes] * size, "WORLD_SIZE counts ranks, not nodes."),
            ([ranks_per_node] * size, "WORLD_SIZE counts the ranks of all nodes, not of one."),
            otherwise=f"{job}, WORLD_SIZE is {size}, but you gave {{got}}.",
        )
        ranks = [variables["RANK"] for variables in processes]
        require(
            sorted(ranks) == list(range(size)),
            f"{job}, your ranks are {ranks}. They must be 0 to {size - 1}, once each.",
        )
        require(
            ranks == list(range(size)),
            f"{job}, your ranks are {ranks}, node by node. torchrun numbers all of node 0's ranks "
            "first, and then node 1's.",
        )
        compare(
            [variables["LOCAL_RANK"] for variables in processes],
            [local_rank for _, local_rank in places(nodes, ranks_per_node)],
            otherwise=f"{job}, your local ranks are {{got}}. They start at 0 on each node.",
        )
    return "Those are the numbers that torchrun gives, on any number of nodes."
