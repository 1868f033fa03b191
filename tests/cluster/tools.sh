# shellcheck shell=bash
# Where install.sh puts the programs from conda-forge, and where run.sh finds them.
tools=${XDG_CACHE_HOME:-$HOME/.cache}/ddp-tutorial
export KUBERNETES_TOOLS=$tools/kubernetes-1.34.3 APPTAINER_TOOLS=$tools/apptainer-1.4.5
