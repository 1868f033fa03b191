"""Judges for lessons 11 to 13."""

from collections.abc import Callable

import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from ddp_tutorial.course.exercises.grading import (
    RANKS,
    compare,
    grader,
    gradients,
    inputs_of,
    on_ranks,
    require,
    shown,
    small_model,
    watching_calls,
    weights,
)
from ddp_tutorial.course.exercises.results import number_from, tensor_from, truth_from
from ddp_tutorial.world import World

PIECE = 2  # Samples in each piece of an accumulated batch.


@grader
def throughput(answer: Callable) -> str:
    def observe(world: World, samples: list[int], seconds: list[float]) -> float:
        speed = answer(samples[world.rank], seconds[world.rank])
        return number_from(speed, "the samples a second, as one number, on every rank")

    for samples, seconds in (([100, 100, 100], [1.0, 4.0, 1.0]), ([70, 31], [0.25, 0.75])):
        size, total = len(samples), sum(samples)
        speeds = [count / time for count, time in zip(samples, seconds)]
        compare(
            on_ranks(observe, samples, seconds, ranks=size),
            [total / max(seconds)] * size,
            (speeds, "Each rank reports its own speed, not the job's."),
            (
                [sum(speeds)] * size,
                "You added up the ranks' speeds, but the quick ones wait for the slow one.",
            ),
            (
                [total * size / sum(seconds)] * size,
                "You used the mean time. The job is done when its slowest rank is.",
            ),
            (
                [count / max(seconds) for count in samples],
                "The time is right, but those are one rank's samples.",
            ),
            (
                [count * size / max(seconds) for count in samples],
                "The ranks need not have done equally many samples. Add them up.",
            ),
            (
                [total / sum(seconds)] * size,
                "You added up the times, but the ranks work side by side.",
            ),
            otherwise=f"The ranks did {samples} samples in {seconds} seconds. You said {{got}}.",
        )
    return "All the samples, over the slowest rank's time."


def one_process_gradient(inputs: list[torch.Tensor]) -> torch.Tensor:
    with torch.random.fork_rng(devices=[]):  # This runs in the notebook, whose seed is not ours.
        model = small_model()
    model(torch.cat(inputs)).square().mean().backward()
    return gradients(model)


@grader
def accumulate_quietly(answer: Callable) -> str:
    def refuse_joined_pieces(_: torch.nn.Module, inputs: tuple) -> None:
        require(
            len(inputs[0]) <= PIECE,
            "You joined the pieces. We accumulate because the whole batch does not fit in memory: "
            "give the model one piece at a time.",
        )

    def observe(world: World, pieces: int) -> tuple[int, torch.Tensor]:
        model = DistributedDataParallel(small_model())
        model.module.register_forward_pre_hook(refuse_joined_pieces)
        # DDP's own all-reduce now goes through Python, where it is counted like one made by hand.
        model.register_comm_hook(None, allreduce_hook)
        calls: list[str] = []
        with watching_calls(calls.append):
            answer(model, list(inputs_of(world.rank, pieces * PIECE).split(PIECE)))
        return calls.count("all_reduce"), gradients(model)

    for size, pieces in ((RANKS, 4), (2, 1)):
        right = one_process_gradient([inputs_of(rank, pieces * PIECE) for rank in range(size)])
        for messages, gradient in on_ranks(observe, pieces, ranks=size):
            require(
                messages > 0,
                "Nothing was all-reduced. The last piece's forward and backward passes must both "
                "be outside no_sync().",
            )
            require(
                messages == 1,
                f"{messages} all-reduces. For every piece but the last, both the forward and the "
                "backward pass go in no_sync().",
            )
            compare(
                gradient,
                right,
                (
                    right * pieces,
                    f"The gradient is {pieces} times too large: backward() adds, so divide each "
                    "loss.",
                ),
                (right / size, "Too small by the world size: DDP divides by that already."),
                (right * pieces / 4, f"You divide by 4, but here len(pieces) is {pieces}."),
                otherwise="One all-reduce, but not the whole batch's gradient. Does it come last, "
                "and does every piece count equally?",
            )
    return "The whole batch's gradient, for one all-reduce."


@grader
def replicas_agree(answer: Callable) -> str:
    def verdict(model: torch.nn.Module) -> bool:
        before = weights(model)
        agree = truth_from(answer(model), "True or False, on every rank")
        require(
            torch.equal(weights(model), before), "Your check overwrote the weights. Work on a copy."
        )
        return agree

    def observe(world: World, faults: list[tuple[int, dict[int, float], str]]) -> list[bool]:
        verdicts = [verdict(small_model())]
        for odd_rank, changes, _ in faults:
            model = small_model()
            if world.rank == odd_rank:
                changed = weights(model)
                for place, amount in changes.items():
                    changed[place] += amount
                torch.nn.utils.vector_to_parameters(changed, model.parameters())
            verdicts.append(verdict(model))
        return verdicts

    for size in (RANKS, 4):
        faults = [  # The odd rank, what is added to which of its weights, and the same in words.
            (size - 1, {-1: 0.01}, "a larger last weight"),
            (0, {0: -0.01}, "a smaller first weight"),
            (1, {0: -0.01}, "a smaller first weight"),
            (1, {0: 0.25, 1: -0.25}, "one weight larger and one smaller, with the same sum"),
        ]
        by_case = list(zip(*on_ranks(observe, faults, ranks=size)))
        when_equal, when_unequal = by_case[0], by_case[1:]
        require(
            all(when_equal),
            "The replicas were equal, and you said that they differ. If you compare with a mean "
            "or a sum, remember that it is rounded.",
        )
        for (rank, _, change), said in zip(faults, when_unequal):
            require(not all(said), f"Rank {rank} of {size} had {change}, and nobody noticed.")
            require(not any(said), f"The ranks said {said}. All must know, or they will part ways.")
    return "Worth calling every thousand steps in a real job."


@grader
def loss_for_backward(answer: Callable) -> str:
    def observe(world: World, inputs: list[torch.Tensor]) -> torch.Tensor:
        model = DistributedDataParallel(small_model())
        loss = answer(model(inputs[world.rank]).square().mean(dim=1))
        number_from(loss, "one number, in a tensor on which backward() can be called")
        require(
            isinstance(loss, torch.Tensor) and loss.requires_grad,
            "backward() cannot reach the model from your result. Return a tensor computed from "
            "`token_losses`, without item() or detach().",
        )
        loss.backward()
        return gradients(model)

    for counts in ([1, 4, 7], [9, 2]):
        size, tokens = len(counts), sum(counts)
        inputs = [inputs_of(rank, count) for rank, count in enumerate(counts)]
        right = one_process_gradient(inputs)
        of_means = torch.stack([one_process_gradient([own]) for own in inputs]).mean(dim=0)
        compare(
            on_ranks(observe, inputs, ranks=size)[0],
            right,
            (of_means, f"Still a mean of means: ranks with {counts} tokens have an equal say."),
            (right / size, "Too small by the world size: DDP will divide by that as well."),
            (
                right * tokens / size,
                "That is a sum over tokens. Divide by the number of tokens on all ranks.",
            ),
            otherwise=f"On {size} ranks, the gradient is not that of the mean over all {tokens} "
            "tokens.",
        )
    return "Every token has the same say, whichever rank it is on."


def vector_of(rank: int, length: int) -> torch.Tensor:
    """Quarters of either sign, in no order, and other ones on each rank."""
    return torch.randint(-20, 20, (length,), generator=torch.Generator().manual_seed(rank)) / 4


@grader
def my_slice_of_the_mean(answer: Callable) -> str:
    def observe(world: World, held: list[torch.Tensor]) -> torch.Tensor:
        return tensor_from(answer(held[world.rank]), "this rank's slice, as one tensor")

    for size, length in ((RANKS, 6), (2, 10)):
        held = [vector_of(rank, length) for rank in range(size)]
        mean = torch.stack(held).mean(dim=0)
        own_slices = [held[rank].chunk(size)[rank] for rank in range(size)]
        compare(
            on_ranks(observe, held, ranks=size),
            mean.chunk(size),
            ((mean * size).chunk(size), "Those are slices of the sum. Divide by the world size."),
            ([mean] * size, "Every rank has the whole mean, so nothing was saved. Keep one slice."),
            (own_slices, "No rank heard from the others."),
            ([own / size for own in own_slices], "You divided, but no rank heard from the others."),
            otherwise=f"The mean is {shown(mean)}. Cut into {size} equal slices, slice r is rank "
            "r's. But the ranks returned {got}.",
        )
    return "That is what FSDP2 does after each block's backward pass."


@grader
def whole_from_slices(answer: Callable) -> str:
    def observe(world: World, slices: list[torch.Tensor]) -> torch.Tensor:
        return tensor_from(answer(slices[world.rank]), "the slices joined into one tensor")

    for size, length in ((RANKS, 2), (2, 5)):
        slices = [vector_of(rank, length) for rank in range(size)]
        rows = torch.stack(slices)
        for rank, whole in enumerate(on_ranks(observe, slices, ranks=size)):
            compare(
                whole,
                torch.cat(slices),
                (slices[rank], f"Rank {rank} still has only its own slice."),
                (rows.sum(dim=0), "You added the slices up. Lay them side by side."),
                (rows, "The right numbers, in rows. Join them end to end."),
                (slices[-1].repeat(size), f"Your list holds one buffer {size} times over."),
                otherwise=f"The slices are {shown(slices)}, but rank {rank} returned {{got}}.",
            )
    return "That is what FSDP2 does before each block runs."
