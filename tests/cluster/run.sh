#!/usr/bin/env bash
# Usage: run.sh [slurm] [kubernetes] [image]
# Installs what is missing, then starts each cluster in namespaces of its own and runs its tests
# there. Ending a namespace's first process ends its cluster, so nothing is left on the host.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
export REPO=${here%/tests/cluster}
[[ $(id -u) == 0 ]] || { echo "The cluster tests make namespaces. Run them as root." >&2; exit 2; }

# shellcheck source=tests/cluster/tools.sh
source "$here/tools.sh"
"$here/install.sh"
export PATH=$REPO/.venv/bin:$PATH:$KUBERNETES_TOOLS/bin:$APPTAINER_TOOLS/bin

WORK=$(mktemp -d /var/tmp/ddp-cluster.XXXXXX)
export WORK
chmod 755 "$WORK"
cgroups=()

clean_up() {
    for folder in "${cgroups[@]}"; do
        for _ in {1..50}; do  # The kernel takes a moment to empty a group.
            [[ -d $folder ]] || break
            find "$folder" -depth -type d -exec rmdir {} + 2>/dev/null || sleep 0.2
        done
    done
    rm -rf --one-file-system "$WORK"
}
trap clean_up EXIT

# A child of our own control group in each hierarchy, for the kubelet to treat as the root.
make_cgroups() {
    while IFS=: read -r _ controllers path; do
        if [[ -n $controllers ]]; then
            mount=/sys/fs/cgroup/${controllers#name=}
        else
            mount=$(findmnt -n -t cgroup2 -o TARGET | sed -n 1p)
        fi
        [[ -d $mount ]] || continue
        folder=$mount$path/${WORK##*/}
        mkdir "$folder"
        cgroups+=("$folder")
        if [[ $controllers == cpuset ]]; then
            for file in cpuset.cpus cpuset.mems; do cat "$folder/../$file" >"$folder/$file"; done
        fi
        # By default the whole cluster would get as much of a busy machine as one other process.
        if [[ -f $folder/cpu.shares ]]; then echo 16384 >"$folder/cpu.shares"; fi
        if [[ -f $folder/cpu.weight ]]; then echo 1600 >"$folder/cpu.weight"; fi
    done </proc/self/cgroup
}

apart=(unshare --pid --fork --kill-child --mount --mount-proc --net --uts --ipc)
(($#)) || set -- slurm kubernetes image
for cluster in "$@"; do
    read -ra options <<<"${ARGS:-}"
    tests=(pytest "$here/test_$cluster.py" --basetemp="$WORK/$cluster-tests" "${options[@]}")
    case $cluster in
        slurm) "${apart[@]}" "$here/slurm.sh" "${tests[@]}" ;;
        image) "${apart[@]}" "${tests[@]}" ;;
        kubernetes)
            make_cgroups
            (
                for folder in "${cgroups[@]}"; do echo "$BASHPID" >"$folder/cgroup.procs"; done
                exec "${apart[@]}" --cgroup "$here/kubernetes.sh" "${tests[@]}"
            )
            ;;
        *) echo "Unknown cluster $cluster. Use slurm, kubernetes or image." >&2; exit 2 ;;
    esac
done
