"""Graders for lessons 08 to 10. The one for lesson 08's job file is in job_file.py."""

import re
import shlex
from collections.abc import Callable
from typing import Any

from ddp_tutorial.cluster.rehearsal import container_command
from ddp_tutorial.course.exercises.grading import (
    Wrong,
    compare,
    grader,
    on_one_rank,
    on_ranks,
    require,
    short_repr,
    simulate_hash_randomization,
)
from ddp_tutorial.course.exercises.results import (
    env_int_from,
    number_from,
    pair_from,
    rank_variables_from,
    wrong_type,
)
from ddp_tutorial.world import World


def as_env(**variables: Any) -> dict[str, str]:
    return {name: str(value) for name, value in variables.items()}


def slurm_tasks(tasks_per_node: list[int]) -> list[dict[str, str]]:
    """The environment variables that Slurm sets for each task of a job."""
    tasks: list[dict[str, str]] = []
    for node, count in enumerate(tasks_per_node):
        for local_id in range(count):
            variables = as_env(
                SLURM_PROCID=len(tasks),
                SLURM_LOCALID=local_id,
                SLURM_NODEID=node,
                SLURM_NTASKS=sum(tasks_per_node),
                SLURM_NNODES=len(tasks_per_node),
            )
            tasks.append(variables)
    return tasks


@grader
def from_slurm(answer: Callable) -> str:
    layouts = [[2, 2], [3, 3], [4, 4, 4]]

    def run(_: World) -> list[list[dict[str, int]]]:
        return [[rank_variables_from(answer(env)) for env in slurm_tasks(job)] for job in layouts]

    for layout, tasks in zip(layouts, on_one_rank(run)):
        job = f"On {len(layout)} nodes with {layout[0]} tasks each"
        world_size = sum(layout)
        compare(
            [task["RANK"] for task in tasks],
            list(range(world_size)),
            otherwise=f"{job}, the ranks are {{got}}. A rank must be unique across the whole job.",
        )
        compare(
            [task["WORLD_SIZE"] for task in tasks],
            [world_size] * world_size,
            ([len(layout)] * world_size, "WORLD_SIZE counts tasks, not nodes."),
            otherwise=f"{job}, WORLD_SIZE is {world_size}, but you returned {{got}}.",
        )
        compare(
            [task["LOCAL_RANK"] for task in tasks],
            [local_id for count in layout for local_id in range(count)],
            otherwise=f"{job}, the local ranks are {{got}}. They start at 0 on each node.",
        )
    return "Each Slurm task now has the variables that torchrun would give a rank."


@grader
def port_for(answer: Callable) -> str:
    consecutive_jobs = [range(7, 12), range(48_213_507, 48_213_512)]
    # Job IDs at which a modulus that is slightly too large gives an invalid port.
    edge_cases = [10_000, 45_536, 64_512, 65_535, 65_536]
    jobs = [*consecutive_jobs[0], *consecutive_jobs[1], *edge_cases, *range(1000, 70_000, 1999)]

    def run(world: World) -> dict[int, int]:
        simulate_hash_randomization(answer, world.rank)
        ports = {}
        for job in jobs:
            port = answer(job)
            if port is None:
                raise wrong_type(port, "the port number")
            ports[job] = env_int_from(port, f"Job {job}'s port")
        return ports

    ports, other_node_ports = on_ranks(run, ranks=2)
    require(
        ports == other_node_ports,
        "The nodes of one job choose different ports. Use nothing but the job ID. "
        "Even the hash() of a string differs from one process to the next.",
    )
    for job, port in ports.items():
        require(
            1024 <= port <= 65535,
            f"Job {job} gets port {port}. An ordinary user can only use ports 1024 to 65535.",
        )
    for group in consecutive_jobs:
        require(
            len({ports[job] for job in group}) == len(group),
            f"Jobs {group[0]} to {group[-1]} could share a node, but some get the same port.",
        )
    return "The port is the same on every node, and differs between consecutive jobs."


@grader
def master_address(answer: Callable) -> str:
    names = [("train", "ranks"), ("big-model-2", "peers")]

    def address(job: str, service: str) -> str:
        result = answer(job, service)
        if not isinstance(result, str):
            raise wrong_type(result, "the address, as a string")
        # The longer forms name the same pod, in the default namespace.
        return re.sub(r"\.default(\.svc(\.cluster\.local\.?)?)?$", "", result)

    addresses = on_one_rank(lambda _: [address(job, service) for job, service in names])
    for (job, service), result in zip(names, addresses):
        compare(
            result,
            f"{job}-0.{service}",
            (f"{job}-0", "Only that pod knows this name. In DNS, the Service's name follows it."),
            (service, "The Service's name resolves to all the pods, not just the first."),
            (
                f"{job}-0.{job}",
                "The last part is the Service's name, which can differ from the Job's.",
            ),
            (f"{job}-1.{service}", "That is the second pod. The index counts from 0."),
            (f"{service}-0.{job}", "The names are swapped. The Job gives the pod its host name."),
            otherwise=f"For Job `{job}` and Service `{service}`, DNS cannot resolve {{got}}. The "
            "address is the pod's host name (the Job's name and the pod's index), a dot, and the "
            "Service's name. It has no port.",
        )
    return "A pod's DNS name is its hostname followed by its subdomain, which is the Service."


@grader
def node_rank_flag(answer: Any) -> str:
    words = list(answer) if isinstance(answer, list | tuple) else [answer]
    require(
        words and all(isinstance(word, str) for word in words),
        f"Your answer is {short_repr(answer)}. Give the flag as a string.",
    )

    def flag_on_pod(index: int) -> str:
        line = container_command({"command": words}, {"JOB_COMPLETION_INDEX": index}, {})
        _variable, *arguments = shlex.split(line)
        # torchrun also accepts the value as a separate argument, and the spelling --node_rank.
        return "=".join(arguments).replace("--node_rank", "--node-rank")

    flags = [flag_on_pod(0), flag_on_pod(1)]
    require(
        "$(" not in flags[0],
        f"torchrun would get {flags[0]} unexpanded: the pod has no variable of that name.",
    )
    require(
        "$" not in flags[0],
        f"torchrun would get {flags[0]} unexpanded: no shell runs this command, and Kubernetes "
        "has its own syntax for variables.",
    )
    compare(
        flags,
        ["--node-rank=0", "--node-rank=1"],
        (["--node-rank=0"] * 2, "Both pods would claim to be node 0."),
        (
            ["--node-rank 0", "--node-rank 1"],
            "No shell splits this string at the space. Join the name and the value with =.",
        ),
        (["0", "1"], "That is the right value. Give the whole flag, with its name."),
        otherwise="The two pods would pass {got} to torchrun.",
    )
    return "Kubernetes expands $(NAME) itself, so no shell is needed."


def operator_variables(pod: int, pods: int, version: str, per_pod: int | None) -> dict[str, str]:
    """The environment of a PyTorchJob's pod. `per_pod` is the job's nprocPerNode, if it is set."""
    address = "train-master-0"
    port = 23456
    variables = as_env(MASTER_ADDR=address, MASTER_PORT=port, RANK=pod, WORLD_SIZE=pods)
    if version == "1.6":
        return variables
    return variables | as_env(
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

    def run_in_pod(pod: int, pods: int, version: str, per_pod: int | None) -> list[float]:
        env = operator_variables(pod, pods, version, per_pod)
        try:
            result = answer(dict(env))
        except KeyError as missing:
            raise Wrong(
                f"Operator version {version} does not set {missing}. It sets {', '.join(env)}."
            ) from None
        return pair_from(result, "(nnodes, node_rank), as two ints")

    by_case = on_one_rank(lambda _: [run_in_pod(*case) for case in cases])
    for case, numbers in zip(cases, by_case):
        pod, pods, version, per_pod = case
        ranks = pods * (per_pod or 1)
        compare(
            numbers,
            [pods, pod],
            (
                [ranks, pod],
                f"On version 1.7 with nprocPerNode, WORLD_SIZE counts ranks, not pods. Your {pods} "
                f"agents would wait for {ranks} nodes.",
            ),
            ([pod, pods], "The numbers are right, but in the wrong order. nnodes is first."),
            otherwise=f"Pod {pod} of {pods} returned {{got}} on operator version {version}, "
            f"but torchrun needs [{pods}, {pod}]. Read both numbers from `env`.",
        )
    return "That works on both old and new versions of the operator."


@grader
def local_rank_anywhere(answer: Callable) -> str:
    # (environment, expected local rank, feedback for any other result)
    cases: list[tuple[dict[str, str], int, str]] = []
    for local in (1, 0, 11):
        rank = 16 + local
        launchers = {
            "torchrun": as_env(RANK=rank, LOCAL_RANK=local),
            "srun": as_env(SLURM_PROCID=rank, SLURM_LOCALID=local),
            "mpirun": as_env(OMPI_COMM_WORLD_RANK=rank, OMPI_COMM_WORLD_LOCAL_RANK=local),
        }
        for name, env in launchers.items():
            feedback = (
                f"Under {name}, local rank {local} would use GPU {{got}}. "
                f"Its variables are {', '.join(env)}."
            )
            cases.append((env, local, feedback))
    nested = (
        "When torchrun runs inside srun, all of its ranks have the same SLURM_LOCALID. "
        "Which variable should take priority?"
    )
    cases.append((as_env(SLURM_LOCALID=0, LOCAL_RANK=3), 3, nested))
    cases.append((as_env(SLURM_LOCALID=1, LOCAL_RANK=0), 0, nested))
    cases.append((as_env(HOME="/home/you"), 0, "With no launcher at all, the answer should be 0."))

    def run(_: World) -> list[float]:
        wanted = "the local rank as an int, or 0 if there is no launcher"
        return [number_from(answer(dict(env)), wanted) for env, _, _ in cases]

    for (_, expected, feedback), result in zip(cases, on_one_rank(run)):
        compare(result, expected, otherwise=feedback)
    return "The innermost launcher's variable takes priority."
