"""Judges for lessons 14 to 16."""

import copy
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ddp_tutorial.course.exercises.grading import (
    RANKS,
    Wrong,
    compare,
    grader,
    inputs_of,
    on_one_rank,
    on_ranks,
    require,
    same,
    shown,
    small_model,
    weights,
)
from ddp_tutorial.course.exercises.results import (
    number_from,
    prediction_from,
    tensor_from,
    unwanted,
)
from ddp_tutorial.world import World


@grader
def one_goes_first(answer: Callable) -> str:
    def observe(world: World) -> tuple[list[tuple[float, float]], bool]:
        calls, data = [], f"the data of rank {world.rank}"

        def load() -> str:
            began = time.time()
            time.sleep(0.3 if world.rank == 0 else 0)
            calls.append((began, time.time()))
            return data

        result = answer(load)
        return calls, isinstance(result, str) and result == data

    calls, returned = zip(*on_ranks(observe))
    for rank, own in enumerate(calls):
        require(own, f"Rank {rank} never called load(). Each rank must read the cache for itself.")
        require(len(own) == 1, f"Rank {rank} called load() {len(own)} times. Once is enough.")
    ((_, first_ended),) = calls[0]
    for rank, ((began, _),) in enumerate(calls[1:], start=1):
        require(began >= first_ended, f"Rank {rank} began to load before rank 0 had finished.")
    require(all(returned), "The order is right. Now return what load() returned, on every rank.")
    return "One fills the cache, and the others find it full."


@grader
def confusion_matrix(answer: Callable) -> str:
    def observe(world: World, shares: list[torch.Tensor], classes: int) -> torch.Tensor:
        labels, predictions = shares[world.rank].clone().unbind(dim=1)
        return tensor_from(answer(predictions, labels, classes), "the matrix, as one tensor")

    def counted(pairs: torch.Tensor, classes: int) -> torch.Tensor:
        matrix = torch.zeros(classes, classes)
        for label, prediction in pairs:
            matrix[label, prediction] += 1
        return matrix

    # Some rank lacks the last class, and some pairs come twice on one rank.
    for classes, counts in ((3, [9, 5, 1]), (4, [3, 20])):
        generator = torch.Generator().manual_seed(classes)
        shares = [torch.randint(classes, (count, 2), generator=generator) for count in counts]
        own = [counted(share, classes) for share in shares]
        right = torch.stack(own).sum(dim=0)
        for rank, matrix in enumerate(on_ranks(observe, shares, classes, ranks=len(counts))):
            compare(
                matrix,
                right,
                (own[rank], f"Rank {rank} has counted only its own samples."),
                (right.T, "Rows and columns are swapped. A row is for a label."),
                (right.flatten(), "The right counts, in one long row. Give them the shape."),
                (
                    torch.stack(own).clamp(max=1).sum(dim=0),
                    "A pair that comes twice on a rank was counted once: `matrix[rows, columns] "
                    "+= 1` does that. Use bincount, or a loop.",
                ),
                otherwise=f"The matrix is {shown(right.long())}, but rank {rank} has {{got}}.",
            )
    return "One small all-reduce, however large the test set."


@grader
def finish_step(answer: Callable) -> str:
    def outcome(finish: Callable, max_norm: float, overflow: bool) -> tuple[torch.Tensor, float]:
        model, scaler = small_model(), torch.amp.GradScaler("cpu", growth_interval=1)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        before = weights(model)
        loss = model(inputs_of(0)).square().mean() * (math.inf if overflow else 1)
        scaler.scale(loss).backward()
        finish(model, optimizer, scaler, max_norm)
        return weights(model) - before, scaler.get_scale()

    def correctly(model: Any, optimizer: Any, scaler: Any, max_norm: float) -> None:
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        scaler.step(optimizer)
        scaler.update()

    def observe(_: World) -> None:
        for max_norm in (100.0, 0.05):
            move, scale = outcome(answer, max_norm, overflow=False)
            right_move, right_scale = outcome(correctly, max_norm, overflow=False)
            ratio = (move.norm() / right_move.norm()).item()
            require(ratio != 0, "The weights did not move. Take the step.")
            require(
                ratio > 0.01, "The step was tiny. You clipped the gradient before unscaling it."
            )
            require(ratio < 50, "The step was huge. The gradient is still scaled.")
            require(same(move, right_move), f"The gradient was not clipped to {max_norm}.")
            require(scale == right_scale, "The step is right, but the scaler was not updated.")
        require(
            not outcome(answer, 1.0, overflow=True)[0].any(),
            "After an overflow the weights were ruined. Let the scaler take the step: it skips it.",
        )

    on_one_rank(observe)
    return "Unscale, clip, step, update."


@grader
def perplexity(answer: Callable) -> str:
    def observe(world: World, losses: list[torch.Tensor]) -> float:
        return number_from(answer(losses[world.rank]), "one number, on every rank")

    for counts in ([1, 4, 7], [5, 0]):
        losses = [inputs_of(rank, count).abs().sum(dim=1) for rank, count in enumerate(counts)]
        means, size = torch.stack([own.mean() for own in losses]), len(counts)
        mean = torch.cat(losses).mean()
        compare(
            on_ranks(observe, losses, ranks=size),
            [mean.exp()] * size,
            (means.exp().tolist(), "Each rank has the perplexity of its own tokens."),
            ([mean] * size, "That is the mean loss. Raise e to it."),
            ([means.mean().exp()] * size, f"A mean of means, but the ranks have {counts} tokens."),
            ([means.exp().mean()] * size, "You averaged perplexities. Average the losses first."),
            otherwise=f"For shares of {counts} tokens it is {mean.exp():.2f}. You said {{got}}.",
        )
    return "The same figure on any number of ranks."


@grader
def steps_until_decayed(answer: Any) -> str:
    planned, nodes, gpus = 1200, 2, 4
    compare(
        prediction_from(answer),
        planned / (nodes * gpus),
        (planned, "So it is in plain PyTorch. A prepared scheduler moves further at each call."),
        (planned / gpus, "It moves once for every rank of the job, and there are two nodes."),
        (planned / nodes, "It moves once for every rank, and not for every node."),
        (planned * nodes * gpus, "The other way round: it moves faster, and so ends sooner."),
        otherwise="Not {got}. How far does one call move it?",
    )
    return "After that a cosine climbs again, and a linear decay stays at zero."


@grader
def bare_weights(answer: Callable) -> str:
    names = ["head.weight", "attention_module.bias", "block.module.weight"]
    bare = {name: torch.full((RANKS,), float(number)) for number, name in enumerate(names)}

    def observe(_: World) -> None:
        for prefix in ("", "module.", "_orig_mod.", "_orig_mod.module.", "module._orig_mod."):
            saved = {prefix + name: tensor for name, tensor in bare.items()}
            for checkpoint in (saved, {"epoch": 3, "state_dict": saved}):
                given = copy.deepcopy(checkpoint)
                result = answer(given)
                if not isinstance(result, Mapping):
                    raise unwanted(result, "a dictionary of the weights, by name")
                require("epoch" not in result, "Lightning's weights are under `state_dict`.")
                if missing := [name for name in names if name not in result]:
                    raise Wrong(
                        f"{prefix + missing[0]!r} should become {missing[0]!r}, "
                        f"but your names are {list(result)}."
                    )
                require(len(result) == len(names), f"There are names to spare: {list(result)}.")
                for name in names:
                    require(same(result[name], bare[name]), f"{name} has other values now.")
                require(
                    str(given) == str(checkpoint), "You changed the checkpoint. Make a new one."
                )

    on_one_rank(observe)
    return "Now load_state_dict will take them."
