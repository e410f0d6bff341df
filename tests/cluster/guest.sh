#!/bin/sh
# In the lab's kernel: be a node, with containerd and a kubelet. $1 holds their settings and images.
set -eu
settings=$1
modprobe -d /run/kernel -a veth bridge
hostname whole
ip link set lo up
ip address add 192.0.2.130/25 dev vec0
ip link set vec0 up
ip route add 192.0.2.1 via 192.0.2.129
mount -t cgroup2 cgroup2 /sys/fs/cgroup

# One disk for the node's own files, and two for volumes.
offset=2048
for disk in system one two; do
    dmsetup create $disk --table "0 8388608 linear $LAB_DISK $offset"
    offset=$((offset + 8388608))
done
vgcreate --quiet data /dev/mapper/one /dev/mapper/two
mkfs.ext4 -q -O ^has_journal -E nodiscard /dev/mapper/system
mount -o noinit_itable /dev/mapper/system /var/lib
mount -t tmpfs tmpfs /var/log
mount --make-rshared /

# The kubelet wants a clock speed.
{ cat /proc/cpuinfo; echo 'cpu MHz : 1000.000'; } >/run/cpuinfo
mount --bind /run/cpuinfo /proc/cpuinfo

containerd --config "$settings/containerd.toml" >/var/log/containerd 2>&1 &
until ctr version >/dev/null 2>&1; do sleep 0.5; done
for archive in "$settings"/*.tar; do ctr --namespace k8s.io images import "$archive"; done
exec "$settings/kubelet" --config "$settings/kubelet.json" --kubeconfig "$settings/kubeconfig" \
    --root-dir /var/lib/k0 --cert-dir /var/lib/pki --node-ip 192.0.2.130
