"""Lesson 02's ring: a second right answer to each exercise, and edits of its solution."""

import torch
import torch.distributed as dist


def pass_along(chunk):
    """Blocking calls only: rank 0 speaks first, and the others listen first."""
    rank, ranks = dist.get_rank(), list(range(dist.get_world_size()))
    following = (ranks + [0])[rank + 1]
    arrived = chunk.clone()
    if rank == 0:
        dist.send(chunk, following)
    dist.recv(arrived, ranks[rank - 1])
    if rank != 0:
        dist.send(chunk, following)
    return arrived


def ring_reduce_scatter(chunks, pass_along):
    """One running sum, and negative indices. The other chunks are never touched."""
    rank = dist.get_rank()
    running = chunks[rank - 1]
    for back in range(2, len(chunks) + 1):
        running = pass_along(running) + chunks[rank - back]
    chunks[rank] = running
    return chunks


def ring_all_gather(chunks, pass_along):
    rank = dist.get_rank()
    travelling = chunks[rank]
    with torch.no_grad():
        for back in range(1, len(chunks)):
            travelling = pass_along(travelling)
            chunks[rank - back].copy_(travelling)


LOOP = "    for turn in range(size - 1):"
ALSO_RIGHT = {
    "pass_along": [
        (
            "dist.recv(arrived, src=(rank - 1) % size)",
            "receiving = dist.P2POp(dist.irecv, arrived, (rank - 1) % size)\n"
            "    dist.batch_isend_irecv([receiving])[0].wait()",
        )
    ],
}
MISTAKES = {
    "pass_along": [
        ("return arrived", "return chunk", "its own chunk"),
        ("return arrived", "", "Is `return` missing?"),
        ("return arrived", "return chunk.copy_(arrived)", "You overwrote `chunk`"),
        ("dist.recv", "dist.irecv", "wait() for every transfer"),
        ("empty_like(chunk)", "empty(3)", "same shape and dtype"),
        ("empty_like(chunk)", "empty(chunk.shape, dtype=torch.float64)", "came back as"),
        (
            "torch.empty_like(chunk)",
            "vars(pass_along).setdefault(chunk.shape, torch.empty_like(chunk))",
            "A later call overwrote",
        ),
        (
            "+ 1) % size)\n    dist.recv(arrived, src=(rank - 1)",
            "- 1) % size)\n    dist.recv(arrived, src=(rank + 1)",
            "the wrong way",
        ),
        ("sending.wait()", "dist.all_gather([arrived] * size, chunk)", "torch's all_gather"),
    ],
    "ring_reduce_scatter": [
        ("rank - turn - 1", "rank - turn", "rank 0 of 3 finishes chunk 1, not chunk 0"),
        ("rank - turn - 1", "rank - turn - 2", "rank 0 of 3 finishes chunk 2, not chunk 0"),
        ("rank - turn - 1", "rank + turn - 1", "You sent a chunk 2 and then a chunk 0"),
        ("rank - turn - 1", "rank - turn + 2", "rank 0 of 4 finishes chunk 3"),
        ("outgoing - 1", "outgoing", "Chunk numbers got mixed"),
        ("+=", "=", "but it is rank 1's chunk 0. Add what arrives"),
        ("range(size - 1)", "range(size)", "On 3 ranks you began round 3"),
        ("range(size - 1)", "range(size - 2)", "On 3 ranks you stopped after round 1"),
        ("range(size - 1)", "range(2)", "On 4 ranks you stopped after round 2"),
        ("range(size - 1)", "()", "never called the `pass_along`"),
        ("(chunks[outgoing])", "(outgoing)", "Give pass_along one chunk"),
        ("chunks[incoming] += ", "", "`chunks` is as it was. Put"),
        (
            LOOP,
            f"    from torch.distributed import all_reduce as f; f(chunks[0])\n{LOOP}",
            "torch's",
        ),
    ],
    "ring_all_gather": [
        ("rank - turn", "rank - turn - 1", "Send chunks[rank] first"),
        ("rank - turn", "rank + turn", "You sent a chunk 0 and then a chunk 1"),
        ("outgoing - 1", "outgoing + 1", "in the wrong place"),
        ("] = ", "] += ", "is not added to it"),
        ("range(size - 1)", "range(size)", "began round 3"),
        ("chunks[incoming] = ", "chunks[incoming] = None; ", "Give pass_along one chunk"),
        (LOOP, f"    chunks = list(chunks)\n{LOOP}", "`chunks` is as it was"),
        (LOOP, f"    return dist.all_gather(chunks, chunks[rank])\n{LOOP}", "torch's all_gather"),
    ],
}
