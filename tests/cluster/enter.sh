#!/bin/sh
# Run a command, as root, with a network, a /run and processes of its own. All of them end with it.
set -eu
cd "$(dirname "$0")/../.."
export PATH="$PWD/.venv/bin:$PWD/.lab/kubernetes/bin:$PWD/.lab/bin:$PATH:/usr/sbin:/sbin" CLUSTER_ENTERED=1
exec unshare --net --mount --pid --fork --kill-child --mount-proc \
    sh -ec 'ip link set lo up; mount -t tmpfs tmpfs /run; "$@"; exit' sh "$@"
