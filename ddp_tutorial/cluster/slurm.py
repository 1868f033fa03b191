"""Rendering a job as a Slurm batch script."""

import re
import shlex

from ddp_tutorial.cluster import sbatch
from ddp_tutorial.cluster.description import Description
from ddp_tutorial.cluster.gpus import GPU_CHECK, flight_recorder
from ddp_tutorial.cluster.helper_zip import PACKAGE_FOLDER
from ddp_tutorial.cluster.messages import note
from ddp_tutorial.cluster.options import Option, option_words
from ddp_tutorial.cluster.settings import JOB_FORMAT

FIND_ROUTE = r"""# A node's own host name may resolve to 127.0.1.1, which its peers cannot reach.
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
"""
CHECK_GPUS = f"""\
# Each node runs this before torchrun, so that the job stops at once if a GPU is missing.
check_gpus=$(cat <<'END'
{GPU_CHECK}END
)
"""
FORWARD_SIGNAL = """\
# Slurm sends this shell SIGUSR1 before the time limit. Forward it to the ranks, so that they save.
warned=0
trap 'warned=1; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
"""
WAIT_AND_REQUEUE = """\
job_step=$!
exit_code=0
wait "$job_step" || exit_code=$?  # A signal interrupts this wait, so wait again for the save.
if ((warned)); then
    exit_code=0
    wait "$job_step" || exit_code=$?
elif [[ $(scontrol show job "$SLURM_JOB_ID") =~ PreemptTime=[0-9] ]]; then
    warned=1  # When it preempts a job, Slurm signals the ranks and not this shell.
fi
if ((warned && exit_code != 0 && ${{SLURM_RESTART_COUNT:-0}} < {restarts})); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$exit_code"
"""


def quote(text: str) -> str:
    """Quote text as one shell word on one line. sbatch rejects a file with a carriage return."""
    if not re.search(r"[\x00-\x1f\x7f$`\\~‘’“”]", text):
        return shlex.quote(text)
    escaped = text.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n")
    escaped = re.sub(r"[\x00-\x1f\x7f]", lambda control: f"\\x{ord(control[0]):02x}", escaped)
    return f"$'{escaped}'"


def quote_path(path: str) -> str:
    """Quote a path, but let a leading ~/ expand to the home folder on the cluster."""
    return f'"$HOME"/{quote(path[2:])}' if path.startswith("~/") else quote(path)


def variables(job: Description, shutdown_seconds: int) -> dict[str, str]:
    defaults = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(shutdown_seconds)}
    if any(option.is_one_of("--max-restarts") for option in job.torchrun):
        # Otherwise restarted ranks read the previous attempt's addresses from the store.
        defaults["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    return defaults | job.variables


def flight_recorder_lines(job: Description) -> list[str]:
    """Export the defaults, but keep any value that `setup` or the submitting shell has set."""
    lines = ["# If an NCCL collective times out, each rank dumps its flight recorder here."]
    for name, value, older_name in flight_recorder(job, "$PWD/nccl_trace_${SLURM_JOB_ID}_rank_"):
        default = f"${{{older_name}:-{value}}}" if older_name else value
        lines.append(f'export {name}="${{{name}:-{default}}}"')
    return lines


def launch_lines(job: Description, options: dict[str, Option], gpus: int) -> list[str]:
    sbatch.check_task_layout(job, "srun", job.srun)
    srun = "srun --kill-on-bad-exit=1"
    if "--cpus-per-task" in options and not sbatch.replacement("--cpus-per-task", job.srun):
        srun += ' --cpus-per-task="$SLURM_CPUS_PER_TASK"'
    lines = [" ".join([srun, *map(quote, option_words(job.srun))])]
    if job.nodes > 1:
        lines.append('bash -c "$find_route" bash')
    if job.container:
        lines.append(f"apptainer exec --nv {quote_path(job.container)}")
        if job.env:  # Set them again inside: Apptainer drops some, and expands ~ in others.
            lines.append(" ".join(["env", *(f'{name}="${name}"' for name in job.env)]))
    if gpus:
        lines.append(f'python3 -c "$check_gpus" {gpus}')
    lines += [
        f"torchrun --nnodes={job.nodes} --nproc-per-node={job.procs_per_node}",
        '--rdzv-backend=c10d --rdzv-endpoint="$head_node:$rendezvous_port"',
        '--rdzv-id="$SLURM_JOB_ID"',
    ]
    if job.is_requeued:
        lines.append("--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1")
    target = job.program.target
    if target.startswith("-"):
        target = f"./{target}"
    lines.append(" ".join(map(quote, job.torchrun_arguments(target))))
    return lines


def report_missing_package(job: Description) -> None:
    """Slurm sends no files with a job, so a container has to get ddp_tutorial some other way."""
    if not job.container or job.program.in_image or "PYTHONPATH" in job.env:
        return
    if any(name.partition(".")[0] == "ddp_tutorial" for name in job.program.imports):
        bind = shlex.quote(f"APPTAINER_BIND={PACKAGE_FOLDER}:/helper/ddp_tutorial")
        note(
            "the job imports ddp_tutorial. If the container does not have it, mount this copy "
            f"with: --env {bind} --env PYTHONPATH=/helper"
        )


def slurm(job: Description) -> str:
    report_missing_package(job)
    options = sbatch.all_options(job)
    exported = variables(job, sbatch.shutdown_seconds(options))
    rendezvous_comment = "# The first node hosts the rendezvous."
    if job.port:
        port = str(job.port)
    else:
        port = "$((20000 + SLURM_JOB_ID % 10000))"
        rendezvous_comment += " Jobs that share that node get different ports."
    lines = [
        "#!/bin/bash",
        f"# Written by `ddp-tutorial job slurm`, format {JOB_FORMAT}. Submit it with sbatch.",
        "# The job inherits the working directory and the environment from which you submit it.",
        *map(sbatch.directive, options.values()),
        "set -eo pipefail",
        "",
        "export SLURM_EXPORT_ENV=ALL  # Make srun pass variables on, even under --export=NONE.",
        *(line for line in sbatch.setup_lines(job) if not sbatch.DIRECTIVE.match(line)),
        *(f"export {name}={quote(value)}" for name, value in exported.items()),
        "",
        rendezvous_comment,
        'head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)',
        f"rendezvous_port={port}",
        "",
    ]
    if job.nodes > 1:
        lines.append(FIND_ROUTE)
    if gpus := sbatch.gpus_on_each_node(job):
        lines += [*flight_recorder_lines(job), "", CHECK_GPUS]
    launch = "# Start one torchrun per node. If one fails, srun stops the others at once.\n"
    launch += " \\\n    ".join(launch_lines(job, options, gpus))
    if job.is_requeued:
        lines += [FORWARD_SIGNAL, f"{launch} &", WAIT_AND_REQUEUE.format(restarts=job.restarts)]
    else:
        lines.append(f"{launch}\n")
    return "\n".join(lines)
