"""Graders for lesson 02's ring all-reduce, which the learner writes in three steps."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist

from ddp_tutorial.course.exercises.core import (
    delay_rank_1,
    require_same_shape_and_dtype,
    tensors_to_exchange,
)
from ddp_tutorial.course.exercises.grading import (
    Wrong,
    compare,
    grader,
    is_close,
    on_ranks,
    require,
    trace_dist_calls,
)
from ddp_tutorial.course.exercises.results import tensor_from
from ddp_tutorial.world import World

# Four ranks tell rank + 2 from rank - 1, which three cannot. With two, both neighbours are the
# same rank.
RING_SIZES = (3, 4, 2)
COLLECTIVES = ("all_gather", "all_reduce", "all_to_all", "broadcast", "gather", "reduce", "scatter")
INDEX_RULE = "The chunk that you receive has an index one lower than the chunk that you send."


def forbid_collectives(advice: str) -> AbstractContextManager:
    def on_call(name: str) -> None:
        if name.startswith(COLLECTIVES):
            raise Wrong(f"You called torch's {name}, but the task is to build it. {advice}")

    return trace_dist_calls(on_call)


@grader
def pass_along(answer: Callable) -> str:
    def run(world: World) -> tuple:
        delay_rank_1(world)
        chunks = tensors_to_exchange(world.rank)
        results = []
        copies = []
        for chunk in chunks:
            with forbid_collectives("Communicate with your two neighbours, using isend and recv."):
                result = answer(chunk)
            results.append(result)
            copies.append(tensor_from(result, "the tensor that you received"))
        return chunks, copies, results

    for world_size in RING_SIZES:
        for rank, (sent, on_return, at_end) in enumerate(on_ranks(run, ranks=world_size)):
            require_passed_along(rank, world_size, sent, on_return, at_end)
    return "Every rank sends a chunk and receives one, all at the same time."


def require_passed_along(
    rank: int, world_size: int, sent: list, on_return: list, at_end: list
) -> None:
    """`on_return` and `at_end` hold the results right after each call, and after all the calls."""
    previous_rank = (rank - 1) % world_size
    next_rank = (rank + 1) % world_size
    own = tensors_to_exchange(rank)
    expected = tensors_to_exchange(previous_rank)
    require_same_shape_and_dtype(on_return, own)
    require(
        is_close(sent, own),
        "You overwrote `chunk`, which the caller still needs. Receive into a new tensor.",
    )
    compare(
        on_return,
        expected,
        (own, f"Rank {rank} of {world_size} returned its own chunk, not the one that it received."),
        (
            tensors_to_exchange(next_rank),
            "Your ring runs in the wrong direction. Send to rank + 1, and receive from rank - 1.",
        ),
        otherwise=f"Rank {rank} of {world_size} did not return rank {previous_rank}'s chunk. Do "
        "the ranks wrap around at the world size? Do you wait() for every transfer before you "
        "return?",
    )
    require(
        is_close(at_end, expected),
        "A later call overwrote an earlier result. Allocate a new buffer in each call.",
    )


def marked_chunk(rank: int, index: int, world_size: int) -> torch.Tensor:
    """A chunk with one non-zero element, at a position that identifies its rank and index.

    Any sum of such chunks therefore shows which chunks went into it.
    """
    chunk = torch.zeros(world_size, world_size)
    chunk[rank, index] = -1.5 if rank % 2 else 2.5
    return chunk.flatten()


def describe_sum(chunk: torch.Tensor, world_size: int) -> str:
    """Put a sum of marked chunks into words, such as "rank 0's chunk 1 + 2 × rank 2's chunk 1"."""
    terms = []
    for rank in range(world_size):
        for index in range(world_size):
            position = rank * world_size + index
            times = float(chunk[position] / marked_chunk(rank, index, world_size)[position])
            if times == 1:
                terms.append(f"rank {rank}'s chunk {index}")
            elif times != 0:
                terms.append(f"{times:.3g} × rank {rank}'s chunk {index}")
    return " + ".join(terms) or "zeros"


def indices_in(chunk: torch.Tensor, world_size: int) -> list[int]:
    """The indices of the marked chunks that went into this one."""
    marks = chunk.reshape(world_size, world_size)  # Rows are ranks, and columns are chunk indices.
    return [index for index in range(world_size) if marks[:, index].any()]


def send_order_advice(sent: list[torch.Tensor], world_size: int) -> str:
    """Return advice if the indices of the sent chunks do not count down by one, and "" if so."""
    indices = [indices_in(chunk, world_size) for chunk in sent]
    if any(len(found) != 1 for found in indices):
        return ""
    for earlier, later in pairwise(found[0] for found in indices):
        received = (earlier - 1) % world_size
        if later != received:
            return (
                f"You sent chunk {earlier} and then chunk {later}. In between you received chunk "
                f"{received}, and that is the one to send next."
            )
    return ""


def run_ring(answer: Callable, world_size: int) -> list[tuple[list, list]]:
    """Return each rank's chunks after the answer ran, and the chunk that it sent in each round."""

    def run(world: World) -> tuple[list, list]:
        chunks = [marked_chunk(world.rank, index, world_size) for index in range(world_size)]
        shape = chunks[0].shape
        sent: list[torch.Tensor] = []

        def is_chunk(value: Any) -> bool:
            return isinstance(value, torch.Tensor) and value.shape == shape

        def recording_pass_along(chunk: torch.Tensor) -> torch.Tensor:
            require(
                is_chunk(chunk),
                "Give pass_along one chunk, such as chunks[i], not its index or the whole list.",
            )
            sent.append(chunk.clone())
            require(
                len(sent) < world_size,
                f"On {world_size} ranks you called pass_along {len(sent)} times. A chunk has "
                "visited every rank after world_size - 1 rounds, with one call in each.",
            )
            received = torch.empty_like(chunk)
            request: Any = dist.isend(chunk.contiguous(), dst=(world.rank + 1) % world_size)
            dist.recv(received, src=(world.rank - 1) % world_size)
            request.wait()
            return received

        before = [chunk.clone() for chunk in chunks]
        with forbid_collectives("Communicate only through the `pass_along` that you are given."):
            result = answer(chunks, recording_pass_along)
        require(sent, f"On {world_size} ranks, you never called the `pass_along` you were given.")
        require(
            len(sent) == world_size - 1,
            f"On {world_size} ranks you stopped after {len(sent)} round(s). A chunk needs "
            "world_size - 1 rounds to visit every rank.",
        )
        require(
            len(chunks) == world_size and all(map(is_chunk, chunks)),
            f"`chunks` must still be a list of {world_size} tensors of the original shape.",
        )
        require(
            result is None or not is_close(chunks, before),
            "You returned a result, but `chunks` is unchanged. Assign to chunks[i] instead.",
        )
        require(
            not is_close(chunks, before),
            "`chunks` is unchanged. Store what pass_along returns in the list, at chunks[i].",
        )
        return chunks, sent

    return on_ranks(run, ranks=world_size)


@grader
def ring_reduce_scatter(answer: Callable) -> str:
    for world_size in RING_SIZES:
        for rank, (chunks, sent) in enumerate(run_ring(answer, world_size)):
            require_reduced(chunks, sent, rank, world_size)
    return "After world_size - 1 rounds, each rank holds the complete sum of one chunk."


def require_reduced(
    chunks: list[torch.Tensor], sent: list[torch.Tensor], rank: int, world_size: int
) -> None:
    indices = range(world_size)
    sums = []
    for index in indices:
        sums.append(sum(marked_chunk(peer, index, world_size) for peer in range(world_size)))
    if is_close(chunks[rank], sums[rank]):
        return
    for index in indices:
        require(
            not is_close(chunks[index], sums[index]),
            f"Almost: rank {rank} of {world_size} completes chunk {index}, not chunk {rank}. Shift "
            "both of your indices, so that chunk `rank` is the one that arrives in the last round.",
        )
    if any(indices_in(chunks[index], world_size) != [index] for index in indices):
        advice = f"You added chunks with different indices. {INDEX_RULE}"
    elif wrong_order := send_order_advice(sent, world_size):
        advice = wrong_order
    elif is_close(chunks[rank] * world_size, sums[rank]):
        advice = "That is the mean. Do not divide."
    else:
        advice = "Add what you receive to your own chunk, and send that sum in the next round."
    raise Wrong(
        f"On rank {rank} of {world_size}, chunks[{rank}] should be the sum of every rank's chunk "
        f"{rank}, but it is {describe_sum(chunks[rank], world_size)}. {advice}"
    )


@grader
def ring_all_gather(answer: Callable) -> str:
    for world_size in RING_SIZES:
        for rank, (chunks, sent) in enumerate(run_ring(answer, world_size)):
            for index, chunk in enumerate(chunks):
                require_gathered(chunk, sent, index, rank, world_size)
    return "Every rank holds every complete chunk. After the reduce-scatter, that is an all-reduce."


def require_gathered(
    chunk: torch.Tensor, sent: list[torch.Tensor], index: int, rank: int, world_size: int
) -> None:
    if is_close(chunk, marked_chunk(index, index, world_size)):
        return
    if chunk.count_nonzero() > 1:
        advice = "The chunk that you receive is already complete. Store it, and do not add it."
    elif wrong_order := send_order_advice(sent, world_size):
        advice = wrong_order
    elif indices_in(chunk, world_size) != [index]:
        advice = f"It is stored at the wrong index. {INDEX_RULE}"
    else:
        advice = "That copy is incomplete. Send chunks[rank] first, then what you last received."
    raise Wrong(
        f"On rank {rank} of {world_size}, chunks[{index}] should be rank {index}'s chunk {index}, "
        f"but it is {describe_sum(chunk, world_size)}. {advice}"
    )
