import torch.distributed as dist


def ring_reduce_scatter(chunks, pass_along):
    rank, size = dist.get_rank(), dist.get_world_size()
    for turn in range(size - 1):
        # Chunk n sets out from rank n + 1, so that its last stop is rank n.
        outgoing = (rank - turn - 1) % size
        incoming = (outgoing - 1) % size
        chunks[incoming] += pass_along(chunks[outgoing])
