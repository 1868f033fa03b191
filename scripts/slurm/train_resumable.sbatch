#!/bin/bash
# Written by `ddp-tutorial job slurm`, format 1. Submit it with sbatch.
# The job inherits the working directory and the environment from which you submit it.
#SBATCH --job-name=train-resumable
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --gpus-per-node=2
#SBATCH --mem=16G
#SBATCH --time=1:30:00
#SBATCH --output=%x-%j.log
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -eo pipefail

export SLURM_EXPORT_ENV=ALL  # Make srun pass variables on, even under --export=NONE.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=120
export OMP_NUM_THREADS=4
export NCCL_DEBUG=WARN

# The first node hosts the rendezvous. Jobs that share that node get different ports.
head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
rendezvous_port=$((20000 + SLURM_JOB_ID % 10000))

# A node's own host name may resolve to 127.0.1.1, which its peers cannot reach.
# Each node runs this first. In that case it uses the interface and address that lead to a peer.
first_nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1,2p)
export first_nodes
find_route=$(cat <<'END'
if ! getent ahosts "$(hostname)" | head -n 1 | grep -qvE '^(127\.|::1)'; then
    peer=$(getent ahosts $first_nodes | grep -m 1 -vE '^(127\.|::1)' | cut -d ' ' -f 1)
    if [[ $(ip route get "$peer") =~ dev\ ([^ ]+).*\ src\ ([^ ]+) ]]; then
        export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-${BASH_REMATCH[1]}}
        export PET_LOCAL_ADDR=${PET_LOCAL_ADDR:-${BASH_REMATCH[2]}}
    fi
fi
exec "$@"
END
)

# Slurm sends this shell SIGUSR1 before the time limit. Forward it to the ranks, so that they save.
warned=0
trap 'warned=1; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1

# Start one torchrun per node. If one fails, srun stops the others at once.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    bash -c "$find_route" bash \
    torchrun --nnodes=2 --nproc-per-node=2 \
    --rdzv-backend=c10d --rdzv-endpoint="$head_node:$rendezvous_port" \
    --rdzv-id="$SLURM_JOB_ID" \
    --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
    -- scripts/templates/train_resumable.py &
job_step=$!
exit_code=0
wait "$job_step" || exit_code=$?  # A signal interrupts this wait, so wait again for the save.
if ((warned)); then
    exit_code=0
    wait "$job_step" || exit_code=$?
elif [[ $(scontrol show job "$SLURM_JOB_ID") =~ PreemptTime=[0-9] ]]; then
    warned=1  # When it preempts a job, Slurm signals the ranks and not this shell.
fi
if ((warned && exit_code != 0 && ${SLURM_RESTART_COUNT:-0} < 5)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$exit_code"
