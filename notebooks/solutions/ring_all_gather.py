import torch.distributed as dist


def ring_all_gather(chunks, pass_along):
    rank, size = dist.get_rank(), dist.get_world_size()
    for turn in range(size - 1):
        # First our own finished chunk, and after that the one that has just arrived.
        outgoing = (rank - turn) % size
        incoming = (outgoing - 1) % size
        chunks[incoming] = pass_along(chunks[outgoing])
