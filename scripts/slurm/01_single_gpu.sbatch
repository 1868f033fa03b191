#!/bin/bash
# Written by `ddp-tutorial job slurm`, format 1. Submit it with sbatch.
# The job inherits the working directory and the environment from which you submit it.
#SBATCH --job-name=single-gpu
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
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

# If an NCCL collective times out, each rank dumps its flight recorder here.
export TORCH_FR_BUFFER_SIZE="${TORCH_FR_BUFFER_SIZE:-${TORCH_NCCL_TRACE_BUFFER_SIZE:-2000}}"
export TORCH_FR_DUMP_TEMP_FILE="${TORCH_FR_DUMP_TEMP_FILE:-${TORCH_NCCL_DEBUG_INFO_TEMP_FILE:-$PWD/nccl_trace_${SLURM_JOB_ID}_rank_}}"
export TORCH_NCCL_DUMP_ON_TIMEOUT="${TORCH_NCCL_DUMP_ON_TIMEOUT:-1}"

# Each node runs this before torchrun, so that the job stops at once if a GPU is missing.
check_gpus=$(cat <<'END'
import os, socket, sys, torch
found = torch.cuda.device_count() if torch.cuda.is_available() else 0
if found < int(sys.argv[1]):
    node = os.environ.get("NODE_NAME") or socket.gethostname()
    sys.exit(f"{node}: torch {torch.__version__} sees {found} of {sys.argv[1]} GPUs. "
             "Check nvidia-smi on that node, and that this torch is built for its driver.")
os.execvp(sys.argv[2], sys.argv[2:])
END
)

# Start one torchrun per node. If one fails, srun stops the others at once.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    python3 -c "$check_gpus" 1 \
    torchrun --nnodes=1 --nproc-per-node=1 \
    --rdzv-backend=c10d --rdzv-endpoint="$head_node:$rendezvous_port" \
    --rdzv-id="$SLURM_JOB_ID" \
    -- scripts/01_single_gpu.py
