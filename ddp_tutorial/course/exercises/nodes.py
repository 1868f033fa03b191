"""Graders for lesson 05: ranks and local ranks on several nodes."""

import os
from collections.abc import Callable

from ddp_tutorial.course.exercises.grading import compare, grader, on_one_rank, on_ranks, require
from ddp_tutorial.course.exercises.results import pair_from, rank_variables_from
from ddp_tutorial.world import World


def rank_layout(nodes: int, ranks_per_node: int) -> list[tuple[int, int]]:
    """Each rank's (node, local rank), in rank order."""
    return [(node, local_rank) for node in range(nodes) for local_rank in range(ranks_per_node)]


def describe_job(nodes: int, ranks_per_node: int) -> str:
    return f"With --nnodes={nodes} and --nproc-per-node={ranks_per_node}"


@grader
def my_duties(answer: Callable) -> str:
    layouts = [(2, 2), (1, 4), (4, 1)]  # (nodes, ranks per node)

    def run_in_layout(rank: int, nodes: int, ranks_per_node: int) -> list[float]:
        node, local_rank = rank_layout(nodes, ranks_per_node)[rank]
        os.environ["GROUP_RANK"] = str(node)
        os.environ["GROUP_WORLD_SIZE"] = str(nodes)
        os.environ["LOCAL_RANK"] = str(local_rank)
        os.environ["LOCAL_WORLD_SIZE"] = str(ranks_per_node)
        return pair_from(answer(), "a pair: the GPU index as an int, and True or False")

    def run(world: World) -> list[list[float]]:
        return [run_in_layout(world.rank, *layout) for layout in layouts]

    by_layout = zip(*on_ranks(run, ranks=4))
    for (nodes, ranks_per_node), results in zip(layouts, by_layout):
        job = describe_job(nodes, ranks_per_node)
        gpus = [gpu for gpu, _ in results]
        saves = [bool(should_save) for _, should_save in results]
        local_ranks = [local_rank for _, local_rank in rank_layout(nodes, ranks_per_node)]
        require(
            gpus == local_ranks or [second for _, second in results] != local_ranks,
            "The pair is in the wrong order. The GPU index is first.",
        )
        compare(
            gpus,
            local_ranks,
            (
                [0, 1, 2, 3],
                f"{job}, ranks 2 and 3 ask for GPUs 2 and 3, which their node does not have. "
                "GPU indices start at 0 on each node.",
            ),
            otherwise=f"{job}, the ranks chose the GPUs {gpus}. Each rank needs a GPU of its own "
            "on its node.",
        )
        if nodes > 1:
            require(
                saves != [local_rank == 0 for local_rank in local_ranks],
                "One rank on every node saves, and they would all write the same file. Only one "
                "rank in the whole job should save.",
            )
        require(
            any(saves),
            f"{job}, no rank saves. Environment variables are strings, and '0' is not equal to 0.",
        )
        require(sum(saves) == 1, f"{job}, exactly one rank should save, but they returned {saves}.")
    return "The local rank selects the GPU, and the global rank decides who saves."


@grader
def rank_variables(answer: Callable) -> str:
    layouts = [(3, 2), (2, 4), (1, 3), (5, 1)]  # (nodes, ranks per node)

    def run_in_layout(nodes: int, ranks_per_node: int) -> list[dict[str, int]]:
        return [
            rank_variables_from(answer(node, local_rank, nodes, ranks_per_node))
            for node, local_rank in rank_layout(nodes, ranks_per_node)
        ]

    by_layout = on_one_rank(lambda _: [run_in_layout(*layout) for layout in layouts])
    for (nodes, ranks_per_node), envs in zip(layouts, by_layout):
        job = describe_job(nodes, ranks_per_node)
        world_size = len(envs)
        compare(
            [env["WORLD_SIZE"] for env in envs],
            [world_size] * world_size,
            ([nodes] * world_size, "WORLD_SIZE counts ranks, not nodes."),
            ([ranks_per_node] * world_size, "WORLD_SIZE counts the ranks on all nodes, not one."),
            otherwise=f"{job}, WORLD_SIZE is {world_size}, but you returned {{got}}.",
        )
        ranks = [env["RANK"] for env in envs]
        require(
            sorted(ranks) == list(range(world_size)),
            f"{job}, your ranks are {ranks}. They must be 0 to {world_size - 1}, once each.",
        )
        require(
            ranks == list(range(world_size)),
            f"{job}, your ranks are {ranks}, listed node by node. torchrun numbers all of node 0's "
            "ranks first, and then node 1's.",
        )
        compare(
            [env["LOCAL_RANK"] for env in envs],
            [local_rank for _, local_rank in rank_layout(nodes, ranks_per_node)],
            otherwise=f"{job}, your local ranks are {{got}}. They start at 0 on each node.",
        )
    return "Those are the values that torchrun sets, on any number of nodes."
