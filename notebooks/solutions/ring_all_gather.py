import torch.distributed as dist


def ring_all_gather(chunks, pass_along):
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    for step in range(world_size - 1):
        # Send our own complete chunk first, and after that the one that we just received.
        send_index = (rank - step) % world_size
        recv_index = (send_index - 1) % world_size
        chunks[recv_index] = pass_along(chunks[send_index])
