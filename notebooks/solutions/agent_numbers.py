def agent_numbers(env):
    return int(env.get("PET_NNODES", env["WORLD_SIZE"])), int(env["RANK"])
