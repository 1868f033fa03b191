"""Lesson 02's ring: an alternative answer to each exercise, and edits of its solution."""

import torch
import torch.distributed as dist


def pass_along(chunk):
    """Blocking calls only: rank 0 sends first, and the others receive first."""
    rank = dist.get_rank()
    ranks = list(range(dist.get_world_size()))
    next_rank = (ranks + [0])[rank + 1]
    received = chunk.clone()
    if rank == 0:
        dist.send(chunk, next_rank)
    dist.recv(received, ranks[rank - 1])
    if rank != 0:
        dist.send(chunk, next_rank)
    return received


def ring_reduce_scatter(chunks, pass_along):
    """Keeps one running sum, uses negative indices, and leaves the other chunks unchanged."""
    rank = dist.get_rank()
    running = chunks[rank - 1]
    for offset in range(2, len(chunks) + 1):
        running = pass_along(running) + chunks[rank - offset]
    chunks[rank] = running
    return chunks


def ring_all_gather(chunks, pass_along):
    rank = dist.get_rank()
    latest = chunks[rank]
    with torch.no_grad():
        for offset in range(1, len(chunks)):
            latest = pass_along(latest)
            chunks[rank - offset].copy_(latest)


LOOP = "    for step in range(world_size - 1):"
ALSO_RIGHT = {
    "pass_along": [
        (
            "dist.recv(received, src=(rank - 1) % world_size)",
            "recv_op = dist.P2POp(dist.irecv, received, (rank - 1) % world_size)\n"
            "    dist.batch_isend_irecv([recv_op])[0].wait()",
        )
    ],
}
MISTAKES = {
    "pass_along": [
        ("return received", "return chunk", "its own chunk"),
        ("return received", "", "Is `return` missing?"),
        ("return received", "return chunk.copy_(received)", "You overwrote `chunk`"),
        ("dist.recv", "dist.irecv", "wait() for every transfer"),
        ("empty_like(chunk)", "empty(3)", "same shape and dtype"),
        ("empty_like(chunk)", "empty(chunk.shape, dtype=torch.float64)", "came back as"),
        (
            "torch.empty_like(chunk)",
            "vars(pass_along).setdefault(chunk.shape, torch.empty_like(chunk))",
            "A later call overwrote",
        ),
        (
            "+ 1) % world_size)\n    dist.recv(received, src=(rank - 1)",
            "- 1) % world_size)\n    dist.recv(received, src=(rank + 1)",
            "the wrong direction",
        ),
        ("request.wait()", "dist.all_gather([received] * world_size, chunk)", "torch's all_gather"),
    ],
    "ring_reduce_scatter": [
        ("rank - step - 1", "rank - step", "rank 0 of 3 completes chunk 1, not chunk 0"),
        ("rank - step - 1", "rank - step - 2", "rank 0 of 3 completes chunk 2, not chunk 0"),
        ("rank - step - 1", "rank + step - 1", "You sent chunk 2 and then chunk 0"),
        ("rank - step - 1", "rank - step + 2", "rank 0 of 4 completes chunk 3"),
        ("send_index - 1", "send_index", "chunks with different indices"),
        ("+=", "=", "but it is rank 1's chunk 0. Add what you receive"),
        ("range(world_size - 1)", "range(world_size)", "On 3 ranks you called pass_along 3 times"),
        ("range(world_size - 1)", "range(world_size - 2)", "On 3 ranks you stopped after 1 round"),
        ("range(world_size - 1)", "range(2)", "On 4 ranks you stopped after 2 round"),
        ("range(world_size - 1)", "()", "never called the `pass_along`"),
        ("(chunks[send_index])", "(send_index)", "Give pass_along one chunk"),
        ("chunks[recv_index] += ", "", "`chunks` is unchanged. Store"),
        (
            LOOP,
            f"    from torch.distributed import all_reduce as f; f(chunks[0])\n{LOOP}",
            "torch's",
        ),
    ],
    "ring_all_gather": [
        ("rank - step", "rank - step - 1", "Send chunks[rank] first"),
        ("rank - step", "rank + step", "You sent chunk 0 and then chunk 1"),
        ("send_index - 1", "send_index + 1", "at the wrong index"),
        ("(chunks[send_index])", "(chunks[rank])", "You sent chunk 0 and then chunk 0"),
        ("] = ", "] += ", "do not add it"),
        ("range(world_size - 1)", "range(world_size)", "called pass_along 3 times"),
        ("chunks[recv_index] = ", "chunks[recv_index] = None; ", "Give pass_along one chunk"),
        (LOOP, f"    chunks = list(chunks)\n{LOOP}", "`chunks` is unchanged"),
        (LOOP, f"    return dist.all_gather(chunks, chunks[rank])\n{LOOP}", "torch's all_gather"),
    ],
}
