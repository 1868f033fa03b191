"""Judges for lesson 02's ring all-reduce, which the learner writes in three steps."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist

from ddp_tutorial.course.exercises.core import (
    arrive_late_on_rank_1,
    require_same_kinds,
    tensors_to_exchange,
)
from ddp_tutorial.course.exercises.grading import (
    Wrong,
    compare,
    grader,
    on_ranks,
    require,
    same,
    watching_calls,
)
from ddp_tutorial.course.exercises.results import tensor_from
from ddp_tutorial.world import World

# On three ranks, two places forward is one place back. On two, both neighbours are one rank.
RING_SIZES = (3, 4, 2)
COLLECTIVES = ("all_gather", "all_reduce", "all_to_all", "broadcast", "gather", "reduce", "scatter")


def without_collectives(advice: str) -> AbstractContextManager:
    def refuse(name: str) -> None:
        if name.startswith(COLLECTIVES):
            raise Wrong(f"You called torch's {name}, but here you write the ring. {advice}")

    return watching_calls(refuse)


@grader
def pass_along(answer: Callable) -> str:
    def observe(world: World) -> tuple:
        arrive_late_on_rank_1(world)
        chunks = tensors_to_exchange(world.rank)
        returned, on_return = [], []
        for chunk in chunks:
            with without_collectives("Talk to your two neighbours only, with isend and recv."):
                returned.append(answer(chunk))
            on_return.append(tensor_from(returned[-1], "the tensor that you received"))
        return chunks, on_return, returned

    for size in RING_SIZES:
        for rank, (sent, on_return, at_the_end) in enumerate(on_ranks(observe, ranks=size)):
            examine_passing(rank, size, sent, on_return, at_the_end)
    return "Every rank hands on a chunk and gets one, all at the same time."


def examine_passing(rank: int, size: int, sent: list, on_return: list, at_the_end: list) -> None:
    previous, following = (rank - 1) % size, (rank + 1) % size
    own, right = tensors_to_exchange(rank), tensors_to_exchange(previous)
    require_same_kinds(on_return, own)
    require(
        same(sent, own),
        "You overwrote `chunk`, which the ring still needs. Receive into a new tensor.",
    )
    compare(
        on_return,
        right,
        (own, f"Rank {rank} of {size} returned its own chunk, not the one that it received."),
        (
            tensors_to_exchange(following),
            "Your ring turns the wrong way. Send to rank + 1, and receive from rank - 1.",
        ),
        otherwise=f"Rank {rank} of {size} did not return rank {previous}'s chunk. Does the ring "
        "close at the world size? Do you wait() for every transfer before you return?",
    )
    require(same(at_the_end, right), "A later call overwrote a result. Make a new buffer for each.")


def marked_chunk(rank: int, number: int, size: int) -> torch.Tensor:
    """Zeros, but for a place of its own, so that any sum of chunks shows what went into it."""
    chunk = torch.zeros(size, size)
    chunk[rank, number] = -1.5 if rank % 2 else 2.5
    return chunk.flatten()


def contents(chunk: torch.Tensor, size: int) -> str:
    """A sum of marked chunks in words, such as "rank 0's chunk 1 + 2 × rank 2's chunk 1"."""
    terms = []
    for rank in range(size):
        for number in range(size):
            place = rank * size + number
            times = float(chunk[place] / marked_chunk(rank, number, size)[place])
            if times == 1:
                terms.append(f"rank {rank}'s chunk {number}")
            elif times != 0:
                terms.append(f"{times:.3g} × rank {rank}'s chunk {number}")
    return " + ".join(terms) or "zeros"


def numbers_in(chunk: torch.Tensor, size: int) -> list[int]:
    """The numbers of the marked chunks that went into this one."""
    marks = chunk.reshape(size, size)  # A row for each rank, a column for each number.
    return [number for number in range(size) if marks[:, number].any()]


def slip_in_sending(sent: list[torch.Tensor], size: int) -> str:
    """Advice, if the chunks that a rank sent do not count down by one. Otherwise nothing."""
    numbers = [numbers_in(chunk, size) for chunk in sent]
    if any(len(found) != 1 for found in numbers):
        return ""
    for earlier, later in pairwise(found[0] for found in numbers):
        if later != (earlier - 1) % size:
            return (
                f"You sent a chunk {earlier} and then a chunk {later}, but what had arrived in "
                f"between, and must go on, was a chunk {(earlier - 1) % size}."
            )
    return ""


def run_ring(answer: Callable, size: int) -> list[tuple[list, list]]:
    """Each rank's chunks after the answer's size - 1 rounds, and what it sent in each round."""

    def observe(world: World) -> tuple[list, list]:
        chunks = [marked_chunk(world.rank, number, size) for number in range(size)]
        shape = chunks[0].shape
        sent: list[torch.Tensor] = []

        def is_a_chunk(value: Any) -> bool:
            return isinstance(value, torch.Tensor) and value.shape == shape

        def counting_pass_along(chunk: torch.Tensor) -> torch.Tensor:
            require(
                is_a_chunk(chunk),
                "Give pass_along one chunk, such as chunks[n]: not its number, and not all chunks.",
            )
            sent.append(chunk.clone())
            require(
                len(sent) < size,
                f"On {size} ranks you began round {len(sent)}. A chunk has met every rank after "
                "size - 1 rounds, of one pass_along each.",
            )
            arrived = torch.empty_like(chunk)
            sending: Any = dist.isend(chunk.contiguous(), dst=(world.rank + 1) % size)
            dist.recv(arrived, src=(world.rank - 1) % size)
            sending.wait()
            return arrived

        before = [chunk.clone() for chunk in chunks]
        with without_collectives("Talk through the `pass_along` that you are given."):
            returned = answer(chunks, counting_pass_along)
        require(sent, f"On {size} ranks, you never called the `pass_along` you were given.")
        require(
            len(sent) == size - 1,
            f"On {size} ranks you stopped after round {len(sent)}. A chunk needs size - 1 rounds.",
        )
        require(
            len(chunks) == size and all(map(is_a_chunk, chunks)),
            f"`chunks` must still be a list of {size} tensors, of the shape that they had.",
        )
        require(
            returned is None or not same(chunks, before),
            "You returned a result, but `chunks` is as it was. Assign to chunks[n] instead.",
        )
        require(
            not same(chunks, before),
            "`chunks` is as it was. Put what pass_along returns into the list, at chunks[n].",
        )
        return chunks, sent

    return on_ranks(observe, ranks=size)


@grader
def ring_reduce_scatter(answer: Callable) -> str:
    for size in RING_SIZES:
        for rank, (chunks, sent) in enumerate(run_ring(answer, size)):
            examine_sums(chunks, sent, rank, size)
    return "After size - 1 rounds, each rank holds one finished sum."


def examine_sums(
    chunks: list[torch.Tensor], sent: list[torch.Tensor], rank: int, size: int
) -> None:
    sums = []
    for number in range(size):
        sums.append(sum(marked_chunk(peer, number, size) for peer in range(size)))
    if same(chunks[rank], sums[rank]):
        return
    for number in range(size):
        require(
            not same(chunks[number], sums[number]),
            f"Nearly: rank {rank} of {size} finishes chunk {number}, not chunk {rank}. Shift both "
            "of your numbers, so that chunk `rank` is the one that arrives in the last round.",
        )
    if any(numbers_in(chunks[number], size) != [number] for number in range(size)):
        advice = "Chunk numbers got mixed. What arrives is one number below the one that you send."
    elif slip := slip_in_sending(sent, size):
        advice = slip
    elif same(chunks[rank] * size, sums[rank]):
        advice = "That is the mean. Do not divide."
    else:
        advice = "Add what arrives to your own chunk, and send that sum on in the next round."
    raise Wrong(
        f"On rank {rank} of {size}, chunks[{rank}] should be the sum of every rank's chunk {rank}, "
        f"but it is {contents(chunks[rank], size)}. {advice}"
    )


@grader
def ring_all_gather(answer: Callable) -> str:
    for size in RING_SIZES:
        for rank, (chunks, sent) in enumerate(run_ring(answer, size)):
            for number, chunk in enumerate(chunks):
                examine_copy(chunk, sent, number, rank, size)
    return "Every rank holds every finished chunk. With the reduce-scatter, that is an all-reduce."


def examine_copy(
    chunk: torch.Tensor, sent: list[torch.Tensor], number: int, rank: int, size: int
) -> None:
    if same(chunk, marked_chunk(number, number, size)):
        return
    if chunk.count_nonzero() > 1:
        advice = "What arrives is finished: it replaces your chunk, and is not added to it."
    elif numbers_in(chunk, size) != [number]:
        advice = "It is in the wrong place. What arrives is one number below the one that you send."
    elif slip := slip_in_sending(sent, size):
        advice = slip
    else:
        advice = "That one is not finished. Send chunks[rank] first, and then what last arrived."
    raise Wrong(
        f"On rank {rank} of {size}, chunks[{number}] should be rank {number}'s chunk {number}, "
        f"but it is {contents(chunk, size)}. {advice}"
    )
