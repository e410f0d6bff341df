#!/bin/sh
# In the lab's kernel: be a node, with containerd and a kubelet. $1 holds their settings and images.
set -eu
settings=$1
. "$settings/variables"
modprobe -d /run/kernel -a veth bridge
hostname whole
. tests/cluster/network.sh

# One disk for the node's own files, two for a group that is made here, and two that stay blank.
offset=2048
carve() {
    dmsetup create "$1" --table "0 $((DISK_GIB << 21)) linear $LAB_DISK $offset"
    offset=$((offset + (DISK_GIB << 21)))
}
carve system
carve one
carve two
carve blank1
carve blank2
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
while read -r image alias; do ctr --namespace k8s.io images tag "$image" "$alias"; done <"$settings/aliases"

# Kubernetes' storage suite logs in to stop the kubelet, and to look at the node's mounts.
if [ -f "$settings/ssh.pub" ]; then
    mkdir -p /run/suite/.ssh /etc/dropbear
    echo 'suite:*:0:0::/run/suite:/bin/sh' >>/etc/passwd
    echo "command=\"$PWD/tests/cluster/e2e/login.sh\" $(cat "$settings/ssh.pub")" >/run/suite/.ssh/authorized_keys
    dropbear -R -s -p 192.0.2.130:22
fi

while :; do
    if [ ! -e /run/kubelet-stopped ]; then
        "$settings/kubelet" --config "$settings/kubelet.json" --kubeconfig "$settings/kubeconfig" \
            --root-dir "$KUBELET_DIR" --cert-dir /var/lib/pki --node-ip 192.0.2.130 --housekeeping-interval 1m &
        echo $! >/run/kubelet.pid
        wait $! || [ -e /run/kubelet-stopped ]
        rm /run/kubelet.pid
    fi
    sleep 1
done
