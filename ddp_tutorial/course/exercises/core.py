"""Judges for lessons 01 and 02, but for the ring."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from ddp_tutorial.course.exercises.grading import (
    compare,
    grader,
    gradients,
    inputs_of,
    on_one_rank,
    on_ranks,
    require,
    small_model,
    weights,
)
from ddp_tutorial.course.exercises.results import number_from, prediction_from, tensor_from
from ddp_tutorial.world import World


@grader
def one_step(answer: Callable) -> str:
    learning_rate, decay = 0.5, 0.25
    images, labels = inputs_of(0), torch.tensor([0, 1, 1, 0, 1])
    earlier_images = inputs_of(1)

    def model_after_backward(batch: torch.Tensor) -> torch.nn.Module:
        model = small_model()
        torch.nn.functional.cross_entropy(model(batch), labels).backward()
        return model

    def movement(model: torch.nn.Module, weight_decay: float) -> torch.Tensor:
        before = weights(model)
        optimizer = torch.optim.SGD(model.parameters(), learning_rate, weight_decay=weight_decay)
        answer(model, optimizer, images.clone(), labels.clone())
        return (before - weights(model)) / learning_rate

    def observe(_: World) -> dict[str, torch.Tensor]:
        return {
            "gradient": gradients(model_after_backward(images)),
            "stale gradient": gradients(model_after_backward(earlier_images)),
            "weights": weights(small_model()),
            "later step": movement(model_after_backward(earlier_images), weight_decay=0),
            "first step": movement(small_model(), weight_decay=decay),
        }

    seen = on_one_rank(observe)
    gradient, stale = seen["gradient"], seen["stale gradient"]
    compare(
        seen["later step"],
        gradient,
        (gradient + stale, "The last step's gradient was never cleared, so it was used again."),
        (stale, "You stepped with the last step's gradient. Clear it, call backward(), then step."),
        (5 * gradient, "The step is 5 times too long for 5 samples: a sum, where a mean belongs."),
        (0 * gradient, "The weights did not move. Are backward() and step() after zero_grad()?"),
        otherwise="The weights moved, but not by the learning rate times the gradient of the "
        "cross-entropy.",
    )
    compare(
        seen["first step"],
        gradient + decay * seen["weights"],
        otherwise="That works for plain SGD only. Let the optimizer that you are given step.",
    )
    return "The weights moved by exactly the learning rate times the gradient."


@grader
def steps_in_an_epoch(answer: Any) -> str:
    data: Any = range(1000)
    compare(
        prediction_from(answer),
        len(DataLoader(data, batch_size=64)),
        (15, "That leaves 40 samples unused. A loader drops them only with drop_last=True."),
        (15.625, "There is no such thing as part of a step. What becomes of the last 40 samples?"),
        otherwise=f"A real loader takes another number of steps than {answer}.",
    )
    return "Fifteen full batches, and a short one of 40."


@grader
def global_mean(answer: Callable) -> str:
    def observe(world: World, values: list[list[float]]) -> float:
        mean = answer(torch.tensor(values[world.rank]))
        return number_from(mean, "the mean, as one number, on every rank")

    for values in (
        [[9.0], [1.0, 3.0], [0.0, 1.0, 4.0]],
        [[-2.5, 0.75, -4.0, 0.0, 0.5], [1.25, -0.5]],
    ):
        size = len(values)
        total, count = sum(map(sum, values)), sum(map(len, values))
        own_means = [sum(own) / len(own) for own in values]
        compare(
            on_ranks(observe, values, ranks=size),
            [total / count] * size,
            (
                [sum(own_means) / size] * size,
                "That is the mean of the ranks' means, but their counts differ.",
            ),
            (own_means, "Each rank returned the mean of its own values only."),
            (
                [total / len(own) for own in values],
                "The sum is over all ranks, but the count is each rank's own.",
            ),
            (
                [sum(own) / count for own in values],
                "The count is over all ranks, but the sum is each rank's own.",
            ),
            (
                [total / size] * size,
                "You divided by the number of ranks, not by the number of values.",
            ),
            otherwise=f"The ranks held {values}, whose mean is {total / count:.4g}, "
            "but returned {got}.",
        )
    return "Sums and counts can be all-reduced. Means cannot."


def tensors_to_exchange(rank: int) -> list[torch.Tensor]:
    """Of several shapes and dtypes. The first two are alike, to show up a buffer that is reused."""
    return [
        torch.tensor([0.5, -1.5, 2.5]) + rank,
        torch.tensor([7.5, 8.5, -9.5]) * (rank + 1),
        torch.arange(2, dtype=torch.int32) + rank,
        torch.arange(6, dtype=torch.float64).reshape(2, 3) + rank,
        torch.arange(100_000.0) + rank,
    ]


def arrive_late_on_rank_1(world: World) -> None:
    """Show up a transfer that nobody waits for."""
    if world.rank == 1:
        time.sleep(0.1)


def require_same_kinds(received: list[torch.Tensor], sent: list[torch.Tensor]) -> None:
    for got, tensor in zip(received, sent):
        require(
            got.shape == tensor.shape and got.dtype == tensor.dtype,
            f"A {tensor.dtype} tensor of shape {tuple(tensor.shape)} came back as {got.dtype} of "
            f"shape {tuple(got.shape)}. Give your buffer the shape and dtype of what you send.",
        )


@grader
def swap(answer: Callable) -> str:
    def observe(world: World) -> list[torch.Tensor]:
        arrive_late_on_rank_1(world)
        wanted = "the tensor that you received"
        return [tensor_from(answer(mine), wanted) for mine in tensors_to_exchange(world.rank)]

    held = [tensors_to_exchange(0), tensors_to_exchange(1)]
    sums = [first + second for first, second in zip(*held)]
    for rank, received in enumerate(on_ranks(observe, ranks=2)):
        require_same_kinds(received, held[rank])
        compare(
            received,
            held[1 - rank],
            (held[rank], f"Rank {rank} returned its own tensor, not the one that it received."),
            (sums, f"Rank {rank} has the sum. Each rank should have the other's tensor."),
            otherwise=f"Rank {rank} did not return rank {1 - rank}'s tensor. "
            "Do you wait() for every transfer before you return?",
        )
    return "The ranks no longer both wait for each other, so the circle is broken."
