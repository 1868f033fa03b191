#!/usr/bin/env bash
# Usage, as root: unshare --net --mount --pid --fork --kill-child two_hosts.sh COMMAND_0 COMMAND_1
# Runs each command on a host of its own, in its own folder. The hosts are 10.0.0.1 and 10.0.0.2 on
# a private link, and each resolves its own name to 127.0.1.1, as Debian does.
set -euo pipefail
mount -t tmpfs tmpfs /run
ip netns add host0
ip netns add host1
ip link add eth0 netns host0 type veth peer name eth0 netns host1
commands=("$@")
for n in 0 1; do
    ip -n "host$n" address add "10.0.0.$((n + 1))/24" dev eth0
    ip -n "host$n" link set eth0 up
    ip -n "host$n" link set lo up
    mkdir "host$n"
    printf '127.0.0.1 localhost\n127.0.1.1 host%s\n' "$n" >"hosts$n"
    nsenter --net="/run/netns/host$n" unshare --uts --mount bash -ec \
        "hostname host$n; mount --bind hosts$n /etc/hosts; cd host$n; ${commands[n]}" &
done
wait -n
wait -n
