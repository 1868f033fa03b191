#!/usr/bin/env bash
# Installs Slurm and a container runtime from Debian, and Kubernetes and Apptainer from conda-forge.
set -euo pipefail
# shellcheck source=tests/cluster/tools.sh
source "$(dirname "$0")/tools.sh"

packages=(slurmctld slurmd slurm-client munge containerd runc containernetworking-plugins buildah iproute2)
if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
    if [[ ! -e /usr/sbin/policy-rc.d ]]; then  # Debian would start the daemons on the host.
        trap 'rm /usr/sbin/policy-rc.d' EXIT
        printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
        chmod +x /usr/sbin/policy-rc.d
    fi
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}"
fi

# from_conda_forge FOLDER PACKAGE...
from_conda_forge() {
    [[ -e $1/installed ]] && return
    conda=$(command -v micromamba mamba conda | sed -n 1p) || true
    [[ -n $conda ]] || { echo "$2 comes from conda-forge. Install micromamba." >&2; exit 2; }
    rm -rf "$1"
    "$conda" create --yes --quiet --prefix "$1" --override-channels -c conda-forge "${@:2}"
    touch "$1/installed"
}
from_conda_forge "$KUBERNETES_TOOLS" kubernetes-{server,node,client}=1.34.3 etcd coredns
from_conda_forge "$APPTAINER_TOOLS" apptainer=1.4.5
