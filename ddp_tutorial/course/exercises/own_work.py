"""Graders for lessons 14 to 16."""

import copy
import math
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ddp_tutorial.course.exercises.grading import (
    RANKS,
    Wrong,
    compare,
    grader,
    is_close,
    on_one_rank,
    on_ranks,
    random_batch,
    require,
    short_repr,
    small_model,
    trace_dist_calls,
    weights,
)
from ddp_tutorial.course.exercises.results import (
    array_from,
    number_from,
    prediction_from,
    wrong_type,
)
from ddp_tutorial.world import World

# The functions of torch.distributed in which a rank can wait for another.
WAITING_CALL = re.compile(r"(monitored_)?barrier|i?recv|broadcast|all_|reduce|gather|scatter")


class Load(NamedTuple):
    """One call of load(), and how often the rank had waited in torch.distributed before it."""

    start: float
    end: float
    waits_before: int


@grader
def one_goes_first(answer: Callable) -> str:
    def run(world: World) -> tuple[list[Load], bool]:
        loads: list[Load] = []
        dist_calls: list[str] = []
        data = f"the data of rank {world.rank}"

        def load() -> str:
            start = time.time()
            if world.rank == 0 and not loads:
                time.sleep(0.3)  # The download.
            waits = [name for name in dist_calls if WAITING_CALL.match(name)]
            loads.append(Load(start, time.time(), len(waits)))
            return data

        with trace_dist_calls(dist_calls.append):
            result = answer(load)
        return loads, isinstance(result, str) and result == data

    for world_size in (RANKS, 2):
        loads_by_rank, returned_data = zip(*on_ranks(run, ranks=world_size))
        for rank, loads in enumerate(loads_by_rank):
            require(
                loads, f"Rank {rank} never called load(). Each rank must read the cache itself."
            )
        download, *reads = [loads[0] for loads in loads_by_rank]
        for rank, read in enumerate(reads, start=1):
            # Times alone would pass a long enough sleep. A rank has waited for the download only
            # if it was in a call that rank 0 had not yet made when the download began.
            require(
                read.waits_before > download.waits_before and read.start >= download.end,
                f"Nothing stops rank {rank} of {world_size} from loading before rank 0 has "
                "finished. It must wait in a call such as dist.barrier(), which rank 0 makes only "
                "after its load(). A sleep is not enough, because a download can take any time.",
            )
        require(
            all(returned_data),
            "The order is right. Now return what load() returned, on every rank.",
        )
    return "Rank 0 fills the cache, and the other ranks only have to read it."


@grader
def confusion_matrix(answer: Callable) -> str:
    def run(world: World, pairs_by_rank: list[torch.Tensor], classes: int) -> torch.Tensor:
        labels, predictions = pairs_by_rank[world.rank].clone().unbind(dim=1)
        return array_from(answer(predictions, labels, classes), "the matrix, as one tensor")

    def count_pairs(pairs: torch.Tensor, classes: int) -> torch.Tensor:
        matrix = torch.zeros(classes, classes)
        for label, prediction in pairs:
            matrix[label, prediction] += 1
        return matrix

    # With these seeds, some rank lacks the last class, and some rank has the same pair twice.
    for classes, counts in ((3, [9, 5, 1]), (4, [3, 20])):
        generator = torch.Generator().manual_seed(classes)
        pairs = [torch.randint(classes, (count, 2), generator=generator) for count in counts]
        local_matrices = torch.stack([count_pairs(local, classes) for local in pairs])
        expected = local_matrices.sum(dim=0)
        for rank, matrix in enumerate(on_ranks(run, pairs, classes, ranks=len(counts))):
            compare(
                matrix,
                expected,
                (local_matrices[rank], f"Rank {rank} has counted only its own samples."),
                (expected.T, "Rows and columns are swapped. Each row belongs to a true label."),
                (
                    expected.flatten(),
                    "The counts are right, but in a flat vector. Reshape it to (classes, classes).",
                ),
                (
                    local_matrices.clamp(max=1).sum(dim=0),
                    "A pair that occurs twice on a rank was counted once, which is what "
                    "`matrix[rows, columns] += 1` does. Use torch.bincount, or a loop.",
                ),
                otherwise=f"The matrix is {short_repr(expected.long())}, but rank {rank} "
                "returned {got}.",
            )
    return "That takes one small all-reduce, however large the test set is."


@grader
def finish_step(answer: Callable) -> str:
    def take_step(finish: Callable, max_norm: float, overflow: bool) -> tuple[torch.Tensor, float]:
        """Return the change in the weights, and the loss scale afterwards."""
        model = small_model()
        scaler = torch.amp.GradScaler("cpu", growth_interval=1)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        before = weights(model)
        loss = model(random_batch(0)).square().mean() * (math.inf if overflow else 1)
        scaler.scale(loss).backward()
        finish(model, optimizer, scaler, max_norm)
        return weights(model) - before, scaler.get_scale()

    def reference(model: Any, optimizer: Any, scaler: Any, max_norm: float) -> None:
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        scaler.step(optimizer)
        scaler.update()

    def run(_: World) -> None:
        for max_norm in (100.0, 0.05):
            update, scale = take_step(answer, max_norm, overflow=False)
            expected_update, expected_scale = take_step(reference, max_norm, overflow=False)
            ratio = (update.norm() / expected_update.norm()).item()
            require(ratio != 0, "The weights did not change. Take the optimizer step.")
            require(
                ratio > 0.01, "The update was tiny. You clipped the gradient before unscaling it."
            )
            require(ratio < 50, "The update was huge. The gradient is still scaled.")
            require(
                is_close(update, expected_update),
                f"The gradient was not clipped to a norm of {max_norm}.",
            )
            require(scale == expected_scale, "The step is right, but the scaler was not updated.")
        update, _scale = take_step(answer, 1.0, overflow=True)
        require(
            not update.any(),
            "After an overflow, the step corrupted the weights. Use scaler.step(optimizer), which "
            "skips a step whose gradients are not finite.",
        )

    on_one_rank(run)
    return "That is the order to remember: unscale, clip, step, update."


@grader
def perplexity(answer: Callable) -> str:
    def run(world: World, losses: list[torch.Tensor]) -> float:
        return number_from(answer(losses[world.rank]), "one number, on every rank")

    for counts in ([1, 4, 7], [5, 0]):
        world_size = len(counts)
        losses = [random_batch(rank, count).abs().sum(dim=1) for rank, count in enumerate(counts)]
        local_means = torch.stack([local.mean() for local in losses])
        mean = torch.cat(losses).mean()
        results = on_ranks(run, losses, ranks=world_size)
        require(
            all(counts) or not any(map(math.isnan, results)),
            f"With {counts} tokens on the ranks, you returned NaN, which is the mean of an empty "
            "tensor. Use the sum of the losses, which is 0 on a rank with no tokens.",
        )
        compare(
            results,
            [mean.exp()] * world_size,
            (local_means.exp().tolist(), "Each rank returned the perplexity of its own tokens."),
            ([mean] * world_size, "That is the mean loss. The perplexity is its exponential."),
            ([2**mean] * world_size, "The losses are natural logarithms, so the base is e, not 2."),
            (
                [local_means.mean().exp()] * world_size,
                f"You used a mean of means, but the ranks have {counts} tokens. All-reduce the "
                "sum and the count instead.",
            ),
            (
                [local_means.exp().mean()] * world_size,
                "You averaged perplexities. Average the losses first, and then take exp.",
            ),
            otherwise=f"With {counts} tokens on the ranks, the perplexity is {mean.exp():.2f}. "
            "The ranks returned {got}.",
        )
    return "The perplexity is the same on any number of ranks."


@grader
def steps_until_decayed(answer: Any) -> str:
    planned_steps = 1200
    nodes = 2
    gpus_per_node = 4
    compare(
        prediction_from(answer),
        planned_steps / (nodes * gpus_per_node),
        (
            planned_steps,
            "That is true in plain PyTorch. A prepared scheduler takes several steps per call.",
        ),
        (
            planned_steps / gpus_per_node,
            "The scheduler takes one step for every rank in the job, and there are two nodes.",
        ),
        (planned_steps / nodes, "The scheduler takes one step per rank, not one per node."),
        (
            planned_steps * nodes * gpus_per_node,
            "It is the other way round: the scheduler advances faster, so the decay ends sooner.",
        ),
        otherwise="It is not {got}. How many steps does the scheduler take in one call?",
    )
    return "After that, a cosine schedule rises again, and a linear decay stays at zero."


@grader
def bare_weights(answer: Callable) -> str:
    keys = ["head.weight", "attention_module.bias", "block.module.weight"]
    expected = {key: torch.full((3,), float(index)) for index, key in enumerate(keys)}

    def run(_: World) -> None:
        for prefix in ("", "module.", "_orig_mod.", "_orig_mod.module.", "module._orig_mod."):
            state_dict = {prefix + key: tensor for key, tensor in expected.items()}
            for checkpoint in (state_dict, {"epoch": 3, "state_dict": state_dict}):
                argument = copy.deepcopy(checkpoint)
                result = answer(argument)
                if not isinstance(result, Mapping):
                    raise wrong_type(result, "a state dict, which maps names to tensors")
                require("epoch" not in result, "Lightning keeps the weights under `state_dict`.")
                if missing := [key for key in keys if key not in result]:
                    raise Wrong(
                        f"{prefix + missing[0]!r} should become {missing[0]!r}, "
                        f"but your keys are {list(result)}."
                    )
                require(len(result) == len(keys), f"There are extra keys in {list(result)}.")
                for key in keys:
                    require(is_close(result[key], expected[key]), f"The values of {key} changed.")
                require(
                    str(argument) == str(checkpoint),
                    "You modified the checkpoint. Return a new dictionary instead.",
                )

    on_one_rank(run)
    return "The unwrapped model's load_state_dict will now accept these weights."
