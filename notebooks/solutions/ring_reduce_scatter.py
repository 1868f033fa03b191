import torch.distributed as dist


def ring_reduce_scatter(chunks, pass_along):
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    for step in range(world_size - 1):
        # Chunk i starts on rank i + 1, so that it ends on rank i.
        send_index = (rank - step - 1) % world_size
        recv_index = (send_index - 1) % world_size
        chunks[recv_index] += pass_along(chunks[send_index])
