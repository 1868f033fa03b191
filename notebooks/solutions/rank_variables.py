def rank_variables(node, local_rank, nodes, ranks_per_node):
    return {
        "RANK": node * ranks_per_node + local_rank,
        "WORLD_SIZE": nodes * ranks_per_node,
        "LOCAL_RANK": local_rank,
    }
