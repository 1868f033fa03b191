"""Judges for lessons 08 to 10."""

import shlex
from collections.abc import Callable
from typing import Any

from ddp_tutorial.notebook.exercises.judging import compare, judge, on_ranks, require
from ddp_tutorial.notebook.rehearsal import container_command
from ddp_tutorial.world import World


@judge
def from_slurm(answer: Callable) -> str:
    def observe(world: World) -> tuple:
        node, local = divmod(world.rank, 2)
        slurm = {"PROCID": world.rank, "LOCALID": local, "NODEID": node, "NTASKS": 4, "NNODES": 2}
        variables = answer({f"SLURM_{name}": str(value) for name, value in slurm.items()})
        return tuple(int(variables[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))

    ranks, sizes, local_ranks = zip(*on_ranks(observe, 4))
    require(ranks == (0, 1, 2, 3), f"The four tasks have the ranks {ranks}: number them job-wide.")
    require(sizes == (4,) * 4, f"The world size is {sizes[0]}. It counts tasks, not nodes.")
    require(
        local_ranks == (0, 1, 0, 1), f"The local ranks {local_ranks} do not start anew on a node."
    )
    return "Slurm's tasks are now ranks."


@judge
def port_for(answer: Callable) -> str:
    jobs = [7, 8, 9, 48_213_507]
    ports, *others = on_ranks(lambda _: [int(answer(job)) for job in jobs])
    require(all(ports == other for other in others), "One job's nodes choose different ports.")
    require(len(set(ports[:3])) == 3, "Jobs 7, 8 and 9 could share a node, but share a port too.")
    for job, port in zip(jobs, ports):
        require(1024 <= port <= 65535, f"Job {job} gets {port}. Users' ports are 1024 to 65535.")
    return "The same on every node, and different for neighbouring jobs."


@judge
def master_address(answer: Callable) -> str:
    compare(
        on_ranks(lambda _: answer("train", "ranks"), 1)[0].split(".default.svc")[0],
        "train-0.ranks",
        ("train-0", "Only that pod itself knows this name. DNS has it under the Service."),
        ("ranks", "The Service's own name leads to all the pods, not to the first."),
        ("train-0.train", "The last part is the Service's name, which need not be the Job's."),
        otherwise="For the Job `train` and the Service `ranks`, DNS does not know {got}.",
    )
    return "The host name, then the subdomain."


@judge
def node_rank_flag(answer: Any) -> str:
    def observe(world: World) -> str:
        container, index = {"command": [str(answer)]}, {"JOB_COMPLETION_INDEX": world.rank}
        return shlex.split(container_command(container, index, {}))[-1].replace("node_", "node-")

    flags = on_ranks(observe, 2)
    require("$" not in flags[0], f"torchrun would get {flags[0]} as it is. There is no shell here.")
    compare(
        flags,
        ["--node-rank=0", "--node-rank=1"],
        (["--node-rank=0"] * 2, "Both pods would claim to be node 0."),
        otherwise="The two pods would pass {got} to torchrun.",
    )
    return "Kubernetes itself fills in $(NAME)."


@judge
def agent_numbers(answer: Callable) -> str:
    def observe(world: World) -> list:
        old = {"RANK": str(world.rank), "WORLD_SIZE": "3"}
        new = old | {"WORLD_SIZE": "12", "PET_NNODES": "3", "PET_NODE_RANK": str(world.rank)}
        return [[int(number) for number in answer(variables)] for variables in (new, old)]

    for pod, ((nodes, number), on_old) in enumerate(on_ranks(observe)):
        require(nodes != 12, "On 1.7 with nprocPerNode, your 3 agents would wait for 12.")
        require(
            [nodes, number] == on_old == [3, pod],
            f"Pod {pod} of 3 said {on_old} on 1.6, and {[nodes, number]} on 1.7.",
        )
    return "Right on old and new operators."


@judge
def local_rank_anywhere(answer: Callable) -> str:
    def observe(world: World) -> list:
        own = str(world.rank)
        names = ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK")
        jobs = [*({name: own} for name in names), {"SLURM_LOCALID": "0", "LOCAL_RANK": own}, {}]
        return [answer(variables) for variables in jobs]

    *plain, nested, alone = on_ranks(observe, 2)[1]
    require(not isinstance(nested, str), "That is text. A GPU's number is an int.")
    for launcher, found in zip(("torchrun", "srun", "mpirun"), plain):
        require(found == 1, f"Under {launcher}, the second rank would take GPU {found}.")
    require(nested == 1, "With torchrun inside srun, all ranks share one SLURM_LOCALID. Who wins?")
    require(alone == 0, "With no launcher at all, the answer should be 0.")
    return "The innermost launcher knows best."
