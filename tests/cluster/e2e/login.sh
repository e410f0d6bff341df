#!/bin/sh
# Runs each command that Kubernetes' storage suite sends to the node. The node has no systemd: guest.sh
# keeps the kubelet running unless /run/kubelet-stopped exists.
sudo() { [ "$1" = --version ] || "$@"; }
systemctl() {
    case $1 in
    stop)
        touch /run/kubelet-stopped
        [ ! -e /run/kubelet.pid ] || kill "$(cat /run/kubelet.pid)"
        while [ -e /run/kubelet.pid ]; do sleep 0.2; done
        ;;
    start) rm -f /run/kubelet-stopped ;;
    show) if [ -e /run/kubelet.pid ]; then echo active; else echo inactive; fi ;;
    *) return 1 ;;
    esac
}
eval "$SSH_ORIGINAL_COMMAND"
