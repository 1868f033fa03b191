# shellcheck shell=bash
# Sourced by the first process of a cluster's namespaces.

# start NAME COMMAND...: run a daemon, with its output in $state/NAME.out.
start() { "${@:2}" >"${state:?}/$1.out" 2>&1 & }

# await WHAT COMMAND...: retry the command. A cluster that does not start is a failure.
await() {
    for _ in {1..240}; do
        "${@:2}" >"${state:?}/await.out" 2>&1 && return
        sleep 0.5
    done
    echo "Gave up waiting for $1." >&2
    tail -n 15 "$state"/*.out >&2
    exit 1
}

mount -t tmpfs -o mode=755 tmpfs /run
ip link set lo up
