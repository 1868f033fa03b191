#!/bin/bash
# Written by `ddp-tutorial job slurm`, format 1. Submit it with sbatch.
# The job inherits the working directory and the environment from which you submit it.
#SBATCH --job-name=single-gpu
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=1
#SBATCH --gpus-per-node=1
#SBATCH --time=0:10:00
#SBATCH --output=%x-%j.log
set -eo pipefail

export SLURM_EXPORT_ENV=ALL  # Make srun pass variables on, even under --export=NONE.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=120
export OMP_NUM_THREADS=1

# The first node hosts the rendezvous. Jobs that share that node get different ports.
head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
rendezvous_port=$((20000 + SLURM_JOB_ID % 10000))

# Start one torchrun per node. If one fails, srun stops the others at once.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    torchrun --nnodes=1 --nproc-per-node=1 \
    --rdzv-backend=c10d --rdzv-endpoint="$head_node:$rendezvous_port" \
    --rdzv-id="$SLURM_JOB_ID" \
    -- scripts/01_single_gpu.py
