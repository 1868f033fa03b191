def local_rank_anywhere(env):
    # The innermost launcher comes first: torchrun may itself have been started by srun.
    for name in ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"):
        if name in env:
            return int(env[name])
    return 0
