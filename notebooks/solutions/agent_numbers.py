def agent_numbers(env):
    # Version 1.6 sets no PET_NNODES, and its WORLD_SIZE counts pods. RANK always counts pods.
    nnodes = int(env.get("PET_NNODES", env["WORLD_SIZE"]))
    node_rank = int(env["RANK"])
    return nnodes, node_rank
