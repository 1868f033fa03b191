"""Two ranks use the same GPU, or a rank uses a GPU that its node does not have."""

from collections import defaultdict

from ddp_tutorial.checking.event_logs import EventLog
from ddp_tutorial.checking.events import GpuSelected, GpuUsed
from ddp_tutorial.checking.run import Run
from ddp_tutorial.checking.verdicts import FAULT, Finding, NotChecked, Passed, Verdict
from ddp_tutorial.instrumenting.wording import capitalize_first, format_ranks, pluralize

LESSON = "05"
USE_LOCAL_RANK = "Choose the GPU by the local rank. The global rank keeps counting across nodes."
SET_DEVICE = "Call torch.cuda.set_device(local_rank) first, and keep everything on that GPU."
UNHIDE_GPUS = (
    "The script's CUDA_VISIBLE_DEVICES hides some of the node's GPUs, and the rest are numbered "
    "from 0. Do not set it, or set it to another GPU on each local rank and use cuda:0."
)


def check(run: Run) -> Verdict:
    model_gpus = [
        {use.gpu for use in rank.events_of(GpuUsed) if use.holds_model} for rank in run.ranks
    ]
    if any(len(gpus) > 1 for gpus in model_gpus):
        return NotChecked("a rank spreads its model over several GPUs")
    if finding := missing_gpu(run) or shared_gpu(run):
        return finding
    if not all(model_gpus):
        return NotChecked("no model was trained on a GPU")
    return Passed()


def hides_gpus(run: Run, rank: EventLog) -> bool:
    return any(each.count < run.plan.gpus_per_node for each in rank.events_of(GpuSelected))


def expected_gpus(run: Run, rank: EventLog) -> int:
    """A script that spawns its own ranks decides for itself how many GPUs a node needs."""
    if run.plan.launcher != "python":
        return 0
    return sum(peer.group_init.node == rank.group_init.node for peer in run.ranks)


def missing_gpu(run: Run) -> Finding | None:
    for rank in run.ranks:
        gpus_on_node = max(run.plan.gpus_per_node, expected_gpus(run, rank))
        for selection in rank.events_of(GpuSelected):
            is_hidden = hides_gpus(run, rank)
            if selection.index >= (selection.count if is_hidden else gpus_on_node):
                visible = pluralize(selection.count, "GPU")
                evidence = (
                    f"Rank {rank.rank} asks for cuda:{selection.index}, but sees only {visible}."
                )
                fix = UNHIDE_GPUS if is_hidden else USE_LOCAL_RANK
                return Finding(FAULT, selection.location, evidence, fix)
        for use in rank.events_of(GpuUsed):  # The GPU may be chosen through CUDA_VISIBLE_DEVICES.
            if use.gpu == str(rank.rank) and rank.rank >= gpus_on_node:
                evidence = (
                    f"Rank {rank.rank} uses GPU {use.gpu}, but its node has only {gpus_on_node}."
                )
                return Finding(FAULT, use.location, evidence, USE_LOCAL_RANK)
    return None


def shared_gpu(run: Run) -> Finding | None:
    users: dict[tuple[int, str], dict[int, GpuUsed]] = defaultdict(dict)
    for rank in run.ranks:
        for use in rank.events_of(GpuUsed):
            users[rank.group_init.node, use.gpu].setdefault(rank.rank, use)
    for (node, gpu), uses in users.items():
        if len(uses) > 1:
            last_use = uses[max(uses)]
            what = "their models" if last_use.holds_model else "tensors in every step"
            evidence = (
                f"{capitalize_first(format_ranks(uses))} put {what} on GPU {gpu} of node {node}."
            )
            fix = SET_DEVICE
            if any(hides_gpus(run, rank) for rank in run.ranks if rank.rank in uses):
                fix = UNHIDE_GPUS
            elif run.plan.launcher == "slurm":
                fix += " (Ignore this if srun makes only one GPU visible to each task.)"
            return Finding(FAULT, last_use.location, evidence, fix)
    return None
