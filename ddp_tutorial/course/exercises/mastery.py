"""Graders for lessons 11 to 13. The one for lesson 11's MyDDP is in own_ddp.py."""

from collections.abc import Callable

import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from ddp_tutorial.course.exercises.grading import (
    RANKS,
    compare,
    grader,
    gradients,
    on_ranks,
    random_batch,
    require,
    short_repr,
    small_model,
    trace_dist_calls,
    weights,
)
from ddp_tutorial.course.exercises.results import array_from, bool_from, number_from
from ddp_tutorial.world import World

MICRO_BATCH_SIZE = 2


@grader
def throughput(answer: Callable) -> str:
    def run(world: World, samples: list[int], seconds: list[float]) -> float:
        result = answer(samples[world.rank], seconds[world.rank])
        return number_from(result, "the samples per second, as one number, on every rank")

    for samples, seconds in (([100, 100, 100], [1.0, 4.0, 2.0]), ([70, 31], [0.25, 0.75])):
        world_size = len(samples)
        total = sum(samples)
        local_throughputs = [count / time for count, time in zip(samples, seconds)]
        compare(
            on_ranks(run, samples, seconds, ranks=world_size),
            [total / max(seconds)] * world_size,
            (local_throughputs, "Each rank returns its own throughput, not the job's."),
            (
                [sum(local_throughputs)] * world_size,
                "You added up the ranks' throughputs, but the fast ranks wait for the straggler.",
            ),
            (
                [total * world_size / sum(seconds)] * world_size,
                "You used the mean time, but the job finishes only when its slowest rank does.",
            ),
            (
                [count / max(seconds) for count in samples],
                "The time is right, but you counted only one rank's samples.",
            ),
            (
                [count * world_size / max(seconds) for count in samples],
                "The ranks may have processed different numbers of samples. Add them up.",
            ),
            (
                [total / sum(seconds)] * world_size,
                "You added up the times, but the ranks run in parallel.",
            ),
            otherwise=f"The ranks processed {samples} samples in {seconds} seconds, and "
            "returned {got}.",
        )
    return "Throughput is the total number of samples, divided by the slowest rank's time."


def single_process_gradient(batches: list[torch.Tensor]) -> torch.Tensor:
    # This runs in the notebook's process, so it must leave the learner's RNG state alone.
    with torch.random.fork_rng(devices=[]):
        model = small_model()
    model(torch.cat(batches)).square().mean().backward()
    return gradients(model)


@grader
def accumulate_quietly(answer: Callable) -> str:
    def require_one_micro_batch(_: torch.nn.Module, inputs: tuple) -> None:
        require(
            len(inputs[0]) <= MICRO_BATCH_SIZE,
            "You concatenated the micro-batches. Gradient accumulation is for batches that do not "
            "fit in memory, so give the model one micro-batch at a time.",
        )

    def run(world: World, batches: list[torch.Tensor]) -> tuple[int, torch.Tensor]:
        model = DistributedDataParallel(small_model())
        model.module.register_forward_pre_hook(require_one_micro_batch)
        # This hook sends DDP's own all-reduce through Python, so that we can count it.
        model.register_comm_hook(None, allreduce_hook)
        calls: list[str] = []
        with trace_dist_calls(calls.append):
            answer(model, list(batches[world.rank].split(MICRO_BATCH_SIZE)))
        return calls.count("all_reduce"), gradients(model)

    for world_size, micro_steps in ((RANKS, 4), (2, 1)):
        batches = [random_batch(rank, micro_steps * MICRO_BATCH_SIZE) for rank in range(world_size)]
        expected = single_process_gradient(batches)
        for all_reduces, gradient in on_ranks(run, batches, ranks=world_size):
            require(
                all_reduces > 0,
                "Nothing was all-reduced. The last micro-batch's forward and backward passes must "
                "both run outside no_sync().",
            )
            require(
                all_reduces == 1,
                f"There were {all_reduces} all-reduces. For every micro-batch but the last, run "
                "both the forward and the backward pass inside no_sync().",
            )
            compare(
                gradient,
                expected,
                (
                    expected * micro_steps,
                    f"The gradient is {micro_steps} times too large. backward() adds to `.grad`, "
                    "so divide each loss by the number of micro-batches.",
                ),
                (
                    expected / world_size,
                    "The gradient is too small by a factor of the world size. DDP already divides "
                    "by that.",
                ),
                (
                    expected * micro_steps / world_size,
                    "You divide by the world size, which DDP already does. Divide by the number "
                    "of micro-batches instead.",
                ),
                (
                    expected * micro_steps / 4,
                    f"You divide by 4, but here the number of micro-batches is {micro_steps}.",
                ),
                otherwise="There was one all-reduce, but the result is not the whole batch's "
                "gradient. Does the all-reduce come last, and does every micro-batch count once?",
            )
    return "That is the whole batch's gradient, at the cost of a single all-reduce."


@grader
def replicas_agree(answer: Callable) -> str:
    def run_answer(model: torch.nn.Module) -> bool:
        before = weights(model)
        in_sync = bool_from(answer(model), "True or False, on every rank")
        require(
            torch.equal(weights(model), before),
            "Your function overwrote the weights. Collectives work in place, so give them a copy.",
        )
        return in_sync

    def run(world: World, divergences: list[tuple[int, dict[int, float], str]]) -> list[bool]:
        results = [run_answer(small_model())]
        for diverged_rank, changes, _ in divergences:
            model = small_model()
            if world.rank == diverged_rank:
                changed = weights(model)
                for index, amount in changes.items():
                    changed[index] += amount
                torch.nn.utils.vector_to_parameters(changed, model.parameters())
            results.append(run_answer(model))
        return results

    for world_size in (RANKS, 4):
        divergences = [  # (rank, {index of a weight: amount to add}, description)
            (world_size - 1, {-1: 0.01}, "a larger last weight"),
            (0, {0: -0.01}, "a smaller first weight"),
            (1, {0: -0.01}, "a smaller first weight"),
            (1, {0: 0.25, 1: -0.25}, "one weight larger and one smaller, with the same sum"),
        ]
        when_in_sync, *when_diverged = zip(*on_ranks(run, divergences, ranks=world_size))
        require(
            all(when_in_sync),
            "The replicas were in sync, but you returned False. If you compare with a mean or a "
            "sum, remember that it has rounding errors.",
        )
        for (rank, _, description), results in zip(divergences, when_diverged):
            require(
                not all(results),
                f"Rank {rank} of {world_size} had {description}, and no rank noticed.",
            )
            require(
                not any(results),
                f"The ranks returned {results}. All must return the same answer, or they would "
                "take different branches and hang.",
            )
    return "This check is worth running every thousand steps or so in a real job."


@grader
def loss_for_backward(answer: Callable) -> str:
    def run(world: World, batches: list[torch.Tensor]) -> torch.Tensor:
        model = DistributedDataParallel(small_model())
        loss = answer(model(batches[world.rank]).square().mean(dim=1))
        number_from(loss, "one number, in a tensor on which backward() can be called")
        require(
            isinstance(loss, torch.Tensor) and loss.requires_grad,
            "Your result is detached from the model, so backward() cannot reach it. Return a "
            "tensor computed from `token_losses`, without item() or detach().",
        )
        loss.backward()
        return gradients(model)

    for counts in ([1, 4, 7], [9, 2]):
        world_size = len(counts)
        tokens = sum(counts)
        batches = [random_batch(rank, count) for rank, count in enumerate(counts)]
        expected = single_process_gradient(batches)
        local_gradients = torch.stack([single_process_gradient([batch]) for batch in batches])
        compare(
            on_ranks(run, batches, ranks=world_size)[0],
            expected,
            (
                local_gradients.mean(dim=0),
                f"That is still a mean of means. The ranks have {counts} tokens, but each rank "
                "gets the same weight.",
            ),
            (
                expected / world_size,
                "The gradient is too small by a factor of the world size. DDP averages over the "
                "ranks, so multiply by the world size to undo that.",
            ),
            (
                expected * tokens / world_size,
                "That is a sum over tokens. Divide by the number of tokens on all ranks.",
            ),
            *[
                (
                    expected * factor / world_size,
                    f"You multiply by {factor}, but this check ran on {world_size} ranks. Use "
                    "dist.get_world_size().",
                )
                for factor in (2, RANKS)
            ],
            otherwise=f"On {world_size} ranks, the gradient is not that of the mean loss over all "
            f"{tokens} tokens.",
        )
    return "Every token has the same weight in the gradient, whichever rank it is on."


def random_vector(seed: int, length: int) -> torch.Tensor:
    """Multiples of 0.25, which are easy to read in feedback."""
    return torch.randint(-20, 20, (length,), generator=torch.Generator().manual_seed(seed)) / 4


@grader
def my_slice_of_the_mean(answer: Callable) -> str:
    def run(world: World, vectors: list[torch.Tensor]) -> torch.Tensor:
        return array_from(answer(vectors[world.rank]), "this rank's slice, as one tensor")

    for world_size, length in ((RANKS, 6), (2, 10)):
        vectors = [random_vector(rank, length) for rank in range(world_size)]
        mean = torch.stack(vectors).mean(dim=0)
        local_slices = [vectors[rank].chunk(world_size)[rank] for rank in range(world_size)]
        compare(
            on_ranks(run, vectors, ranks=world_size),
            mean.chunk(world_size),
            (
                (mean * world_size).chunk(world_size),
                "Those are slices of the sum. Divide by the world size.",
            ),
            (
                [mean] * world_size,
                "Every rank has the whole mean, which saves no memory. Keep only one slice.",
            ),
            (local_slices, "Each rank sliced its own gradient, but the ranks never communicated."),
            (
                [local / world_size for local in local_slices],
                "You divided by the world size, but the ranks never added up their gradients.",
            ),
            otherwise=f"The mean is {short_repr(mean)}. Cut into {world_size} equal slices, slice "
            "r belongs to rank r. The ranks returned {got}.",
        )
    return "FSDP2 does this reduce-scatter after each block's backward pass."


@grader
def whole_from_slices(answer: Callable) -> str:
    def run(world: World, slices: list[torch.Tensor]) -> torch.Tensor:
        return array_from(answer(slices[world.rank]), "the slices concatenated into one tensor")

    for world_size, length in ((RANKS, 2), (2, 5)):
        slices = [random_vector(rank, length) for rank in range(world_size)]
        stacked = torch.stack(slices)
        for rank, result in enumerate(on_ranks(run, slices, ranks=world_size)):
            compare(
                result,
                torch.cat(slices),
                (slices[rank], f"Rank {rank} still has only its own slice."),
                (stacked.sum(dim=0), "You added the slices up. Concatenate them instead."),
                (stacked, "The values are right, but in separate rows. Join them with torch.cat."),
                (
                    slices[-1].repeat(world_size),
                    f"Your list holds the same buffer {world_size} times. Allocate one per rank.",
                ),
                otherwise=f"The slices are {short_repr(slices)}, but rank {rank} returned {{got}}.",
            )
    return "FSDP2 does this all-gather before each block runs."
