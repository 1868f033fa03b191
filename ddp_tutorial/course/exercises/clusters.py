"""Judges for lessons 08 to 10."""

import re
import shlex
from collections.abc import Callable
from typing import Any

from ddp_tutorial.cluster.rehearsal import container_command
from ddp_tutorial.course.exercises.grading import (
    compare,
    grader,
    hash_as_on_a_node_of_its_own,
    on_one_rank,
    on_ranks,
    require,
    shown,
)
from ddp_tutorial.course.exercises.results import (
    number_from,
    pair_from,
    rank_variables_from,
    setting_from,
    unwanted,
)
from ddp_tutorial.world import World


def as_text(**variables: Any) -> dict[str, str]:
    return {name: str(value) for name, value in variables.items()}


def slurm_tasks(tasks_on_each_node: list[int]) -> list[dict[str, str]]:
    """The variables of each of a job's tasks."""
    tasks: list[dict[str, str]] = []
    for node, count in enumerate(tasks_on_each_node):
        for local_id in range(count):
            variables = as_text(
                SLURM_PROCID=len(tasks),
                SLURM_LOCALID=local_id,
                SLURM_NODEID=node,
                SLURM_NTASKS=sum(tasks_on_each_node),
                SLURM_NNODES=len(tasks_on_each_node),
            )
            tasks.append(variables)
    return tasks


@grader
def from_slurm(answer: Callable) -> str:
    layouts = [[2, 2], [3, 3], [4, 4, 4]]

    def observe(_: World) -> list[list[dict[str, int]]]:
        return [[rank_variables_from(answer(env)) for env in slurm_tasks(job)] for job in layouts]

    for layout, tasks in zip(layouts, on_one_rank(observe)):
        job, size = f"On {len(layout)} nodes of {layout[0]} tasks", sum(layout)
        compare(
            [task["RANK"] for task in tasks],
            list(range(size)),
            otherwise=f"{job}, the ranks are {{got}}. Number the tasks job-wide.",
        )
        compare(
            [task["WORLD_SIZE"] for task in tasks],
            [size] * size,
            ([len(layout)] * size, "WORLD_SIZE counts tasks, not nodes."),
            otherwise=f"{job}, WORLD_SIZE is {size}, but you gave {{got}}.",
        )
        compare(
            [task["LOCAL_RANK"] for task in tasks],
            [local_id for count in layout for local_id in range(count)],
            otherwise=f"{job}, the local ranks are {{got}}. They start at 0 on each node.",
        )
    return "Slurm's tasks are now ranks."


@grader
def port_for(answer: Callable) -> str:
    neighbours = [range(7, 12), range(48_213_507, 48_213_512)]
    # Where a remainder that is a little too large would leave the range of ports.
    edges = [10_000, 45_536, 64_512, 65_535, 65_536]
    jobs = [*neighbours[0], *neighbours[1], *edges, *range(1000, 70_000, 1999)]

    def observe(world: World) -> dict[int, int]:
        hash_as_on_a_node_of_its_own(answer, world.rank)
        ports = {}
        for job in jobs:
            port = answer(job)
            if port is None:
                raise unwanted(port, "the port's number")
            ports[job] = setting_from(port, f"Job {job}'s port")
        return ports

    ports, on_the_other_node = on_ranks(observe, ranks=2)
    require(
        ports == on_the_other_node,
        "One job's nodes choose different ports. Use nothing but the job's number. "
        "Even the hash() of a text differs from one process to the next.",
    )
    for job, port in ports.items():
        require(1024 <= port <= 65535, f"Job {job} gets {port}. Users' ports are 1024 to 65535.")
    for group in neighbours:
        require(
            len({ports[job] for job in group}) == len(group),
            f"Jobs {group[0]} to {group[-1]} could share a node, but some share a port too.",
        )
    return "The same on every node, and different for neighbouring jobs."


@grader
def master_address(answer: Callable) -> str:
    names = [("train", "ranks"), ("big-model-2", "peers")]

    def address(job: str, service: str) -> str:
        result = answer(job, service)
        if not isinstance(result, str):
            raise unwanted(result, "the address, as text")
        # The longer forms name the same pod, in the default namespace.
        return re.sub(r"\.default(\.svc(\.cluster\.local\.?)?)?$", "", result)

    addresses = on_one_rank(lambda _: [address(job, service) for job, service in names])
    for (job, service), found in zip(names, addresses):
        compare(
            found,
            f"{job}-0.{service}",
            (f"{job}-0", "Only that pod itself knows this name. DNS has it under the Service."),
            (service, "The Service's own name leads to all the pods, not to the first."),
            (f"{job}-0.{job}", "The last part is the Service's name, which need not be the Job's."),
            (f"{job}-1.{service}", "That is the second pod. The index counts from 0."),
            otherwise=f"For Job `{job}` and Service `{service}`, DNS does not know {{got}}.",
        )
    return "The host name, then the subdomain."


@grader
def node_rank_flag(answer: Any) -> str:
    words = list(answer) if isinstance(answer, list | tuple) else [answer]
    require(
        words and all(isinstance(word, str) for word in words),
        f"Your answer is {shown(answer)}. Give the flag as a string.",
    )

    def flag_on_pod(index: int) -> str:
        line = container_command({"command": words}, {"JOB_COMPLETION_INDEX": index}, {})
        _variable, *arguments = shlex.split(line)
        # torchrun reads `--flag`, `value` as `--flag=value`, and takes either spelling of the name.
        return "=".join(arguments).replace("--node_rank", "--node-rank")

    flags = [flag_on_pod(0), flag_on_pod(1)]
    require(
        "$(" not in flags[0],
        f"torchrun would get {flags[0]} as it is: the pod has no variable of that name.",
    )
    require("$" not in flags[0], f"torchrun would get {flags[0]} as it is. There is no shell here.")
    compare(
        flags,
        ["--node-rank=0", "--node-rank=1"],
        (["--node-rank=0"] * 2, "Both pods would claim to be node 0."),
        (["--node-rank 0", "--node-rank 1"], "No shell splits this at the space. Join it with =."),
        (["0", "1"], "That is the right value. Give the whole flag, with its name."),
        otherwise="The two pods would pass {got} to torchrun.",
    )
    return "Kubernetes itself fills in $(NAME)."


def operator_variables(pod: int, pods: int, version: str, per_pod: int | None) -> dict[str, str]:
    """What a PyTorchJob's pod is given. `per_pod` is the job's nprocPerNode, if it has one."""
    address, port = "train-master-0", 23456
    variables = as_text(MASTER_ADDR=address, MASTER_PORT=port, RANK=pod, WORLD_SIZE=pods)
    if version == "1.6":
        return variables
    return variables | as_text(
        WORLD_SIZE=pods * (per_pod or 1),
        PET_MASTER_ADDR=address,
        PET_MASTER_PORT=port,
        PET_NODE_RANK=pod,
        PET_NNODES=pods,
        PET_NPROC_PER_NODE=per_pod or "auto",
    )


@grader
def agent_numbers(answer: Callable) -> str:
    cases = [
        (pod, pods, version, per_pod)
        for pods in (3, 12)
        for version, per_pod in (("1.6", None), ("1.7", None), ("1.7", 4), ("1.7", 2))
        for pod in (0, 1, pods - 1)
    ]

    def observe(_: World) -> list[list[float]]:
        wanted = "(nnodes, node_rank), as two ints"
        return [pair_from(answer(operator_variables(*case)), wanted) for case in cases]

    for case, numbers in zip(cases, on_one_rank(observe)):
        pod, pods, version, per_pod = case
        ranks = pods * (per_pod or 1)
        compare(
            numbers,
            [pods, pod],
            ([ranks, pod], f"On 1.7 with nprocPerNode, your {pods} agents would wait for {ranks}."),
            ([pod, pods], "The right numbers, the wrong way round. nnodes comes first."),
            otherwise=f"Pod {pod} of {pods} said {{got}} on version {version}.",
        )
    return "Right on old and new operators."


@grader
def local_rank_anywhere(answer: Callable) -> str:
    # The variables, the local rank that they stand for, and what another result means.
    cases: list[tuple[dict[str, str], int, str]] = []
    for local in (1, 0, 11):
        rank = 16 + local
        launchers = {
            "torchrun": as_text(RANK=rank, LOCAL_RANK=local),
            "srun": as_text(SLURM_PROCID=rank, SLURM_LOCALID=local),
            "mpirun": as_text(OMPI_COMM_WORLD_RANK=rank, OMPI_COMM_WORLD_LOCAL_RANK=local),
        }
        for name, env in launchers.items():
            cases.append((env, local, f"Under {name}, local rank {local} would take GPU {{got}}."))
    nested = "With torchrun inside srun, all of its ranks share one SLURM_LOCALID. Which one wins?"
    cases.append((as_text(SLURM_LOCALID=0, LOCAL_RANK=3), 3, nested))
    cases.append((as_text(SLURM_LOCALID=1, LOCAL_RANK=0), 0, nested))
    cases.append((as_text(HOME="/home/you"), 0, "With no launcher at all, the answer should be 0."))

    def observe(_: World) -> list[float]:
        wanted = "the local rank as an int, and 0 under no launcher"
        return [number_from(answer(dict(env)), wanted) for env, _, _ in cases]

    for (_, right, meaning), found in zip(cases, on_one_rank(observe)):
        compare(found, right, otherwise=meaning)
    return "The innermost launcher knows best."
