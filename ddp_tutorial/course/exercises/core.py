"""Graders for lessons 01 and 02. Those for lesson 02's ring all-reduce are in ring.py."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from ddp_tutorial.course.exercises.grading import (
    compare,
    grader,
    gradients,
    is_close,
    on_one_rank,
    on_ranks,
    random_batch,
    require,
    small_model,
    weights,
)
from ddp_tutorial.course.exercises.results import number_from, prediction_from, tensor_from
from ddp_tutorial.world import World


@grader
def one_step(answer: Callable) -> str:
    lr = 0.5
    decay = 0.25
    images = random_batch(0)
    labels = torch.tensor([0, 1, 1, 0, 1])
    previous_images = random_batch(1)

    def model_after_backward(batch: torch.Tensor, softmax: bool = False) -> torch.nn.Module:
        model = small_model()
        outputs = model(batch).softmax(dim=1) if softmax else model(batch)
        torch.nn.functional.cross_entropy(outputs, labels).backward()
        return model

    def applied_gradient(model: torch.nn.Module, weight_decay: float) -> torch.Tensor:
        """Run the answer, and work out from the weights which gradient it stepped with."""
        before = weights(model)
        optimizer = torch.optim.SGD(model.parameters(), lr, weight_decay=weight_decay)
        answer(model, optimizer, images.clone(), labels.clone())
        return (before - weights(model)) / lr

    def run(_: World) -> dict[str, torch.Tensor]:
        return {
            "gradient": gradients(model_after_backward(images)),
            "stale gradient": gradients(model_after_backward(previous_images)),
            "softmax twice": gradients(model_after_backward(images, softmax=True)),
            "weights": weights(small_model()),
            "later step": applied_gradient(model_after_backward(previous_images), weight_decay=0),
            "first step": applied_gradient(small_model(), weight_decay=decay),
        }

    results = on_one_rank(run)
    gradient = results["gradient"]
    stale = results["stale gradient"]
    compare(
        results["later step"],
        gradient,
        (
            gradient + stale,
            "The previous step's gradient was never cleared, so backward() added to it.",
        ),
        (
            stale,
            "You stepped with the previous step's gradient. Clear it, call backward(), and then "
            "step.",
        ),
        (
            5 * gradient,
            "The update is 5 times too large for a batch of 5. The loss should be the mean over "
            "the batch, not a sum.",
        ),
        (
            results["softmax twice"],
            "The softmax is applied twice. Give cross_entropy the logits: it applies its own.",
        ),
        (
            0 * gradient,
            "The weights did not change. Do backward() and step() both come after zero_grad()?",
        ),
        otherwise="The weights changed, but not by the learning rate times the gradient of the "
        "cross-entropy loss. Do you call step() once, on the optimizer that you are given?",
    )
    compare(
        results["first step"],
        gradient + decay * results["weights"],
        otherwise="That works for plain SGD only. Call step() on the optimizer that you are given.",
    )
    return "The weights changed by exactly the learning rate times the gradient."


@grader
def steps_in_an_epoch(answer: Any) -> str:
    dataset: Any = range(1000)
    compare(
        prediction_from(answer),
        len(DataLoader(dataset, batch_size=64)),
        (15, "That leaves 40 samples unused. A DataLoader drops them only with drop_last=True."),
        (15.625, "The number of steps is a whole number. What happens to the last 40 samples?"),
        otherwise=f"A real DataLoader does not take {answer} steps. How many full batches are "
        "there, and what is left over?",
    )
    return "There are 15 full batches, and a last batch of 40 samples."


@grader
def global_mean(answer: Callable) -> str:
    def run(world: World, values: list[list[float]]) -> float:
        mean = answer(torch.tensor(values[world.rank]))
        return number_from(mean, "the mean, as one number, on every rank")

    for values in (
        [[9.0], [1.0, 3.0], [0.0, 1.0, 4.0]],
        [[-2.5, 0.75, -4.0, 0.0, 0.5], [1.25, -0.5]],
    ):
        world_size = len(values)
        total = sum(map(sum, values))
        count = sum(map(len, values))
        local_means = [sum(local) / len(local) for local in values]
        means = on_ranks(run, values, ranks=world_size)
        is_right = [is_close(mean, total / count) for mean in means]
        require(
            all(is_right) or not is_right[0],
            "Rank 0 has the mean, but another rank does not. reduce gives the result to one rank, "
            "and all_reduce gives it to all.",
        )
        compare(
            means,
            [total / count] * world_size,
            (
                [sum(local_means) / world_size] * world_size,
                "That is the mean of the ranks' means. It differs from the global mean when the "
                "ranks hold different numbers of values.",
            ),
            (local_means, "Each rank returned the mean of its own values only."),
            (
                [total / len(local) for local in values],
                "The sum is over all ranks, but the count is each rank's own.",
            ),
            (
                [sum(local) / count for local in values],
                "The count is over all ranks, but the sum is each rank's own.",
            ),
            (
                [total / world_size] * world_size,
                "You divided by the number of ranks, not by the number of values.",
            ),
            otherwise=f"The ranks held {values}, whose mean is {total / count:.4g}, "
            "but returned {got}. Add up all the ranks' values, and divide by how many there are.",
        )
    return "All-reduce the sum and the count, and divide only at the end."


def tensors_to_exchange(rank: int) -> list[torch.Tensor]:
    """Tensors of several shapes and dtypes. The first two match, to expose a reused buffer."""
    return [
        torch.tensor([0.5, -1.5, 2.5]) + rank,
        torch.tensor([7.5, 8.5, -9.5]) * (rank + 1),
        torch.arange(2, dtype=torch.int32) + rank,
        torch.arange(6, dtype=torch.float64).reshape(2, 3) + rank,
        torch.arange(100_000.0) + rank,
    ]


def delay_rank_1(world: World) -> None:
    """Make rank 1 a straggler, to expose an asynchronous transfer that nobody waits for."""
    if world.rank == 1:
        time.sleep(0.1)


def require_same_shape_and_dtype(received: list[torch.Tensor], sent: list[torch.Tensor]) -> None:
    for got, tensor in zip(received, sent):
        require(
            got.shape == tensor.shape and got.dtype == tensor.dtype,
            f"A {tensor.dtype} tensor of shape {tuple(tensor.shape)} came back as {got.dtype} of "
            f"shape {tuple(got.shape)}. Give your receive buffer the shape and dtype of the tensor "
            "that you send.",
        )


@grader
def swap(answer: Callable) -> str:
    def run(world: World) -> list[torch.Tensor]:
        delay_rank_1(world)
        wanted = "the tensor that you received"
        return [tensor_from(answer(tensor), wanted) for tensor in tensors_to_exchange(world.rank)]

    sent = [tensors_to_exchange(0), tensors_to_exchange(1)]
    sums = [first + second for first, second in zip(*sent)]
    for rank, received in enumerate(on_ranks(run, ranks=2)):
        require_same_shape_and_dtype(received, sent[rank])
        compare(
            received,
            sent[1 - rank],
            (sent[rank], f"Rank {rank} returned its own tensor, not the one that it received."),
            (sums, f"Rank {rank} has the sum. Each rank should have the other's tensor."),
            otherwise=f"Rank {rank} did not return rank {1 - rank}'s tensor. "
            "Do you wait() for every transfer before you return?",
        )
    return "The deadlock is gone: the two ranks no longer wait for each other at the same time."
