#!/bin/sh
# In the lab's kernel, at each boot: be a node under systemd, with containerd and a kubelet. $1 holds their
# settings and images.
set -eu
settings=$1
. "$settings/variables"
modprobe -d /run/kernel -a veth bridge
hostname whole
. tests/cluster/network.sh

# One disk for the node's own files, two SCSI disks for a group that is made here, and two that stay blank.
size=$((DISK_GIB << 10))
carve() { dmsetup create "$1" --table "0 $((size << 11)) linear $LAB_DISK $(((1 + $2 * size) << 11))"; }
carve system 0
tests/lab/scsi.sh make one $((1 + size)) $size
tests/lab/scsi.sh make two $((1 + 2 * size)) $size
carve blank1 3
carve blank2 4
if ! blkid --probe /dev/mapper/system; then
    vgcreate --quiet data /dev/disk/by-id/scsi-one /dev/disk/by-id/scsi-two
    mkfs.ext4 -q -O ^has_journal -E nodiscard /dev/mapper/system
fi
mount -o noinit_itable /dev/mapper/system /var/lib

# The kubelet wants a clock speed.
{ cat /proc/cpuinfo; echo 'cpu MHz : 1000.000'; } >/run/cpuinfo
mount --bind /run/cpuinfo /proc/cpuinfo

# service NAME AFTER SETTING...
service() {
    unit=/etc/systemd/system/$1.service after=$2
    shift 2
    printf '%s\n' '[Unit]' DefaultDependencies=no Conflicts=shutdown.target Before=shutdown.target "After=$after" \
        '[Service]' Environment=TMPDIR=/run/tmp Restart=always TasksMax=infinity StandardOutput=tty "$@" >"$unit"
}
service containerd var-lib.mount Type=notify Delegate=yes KillMode=process TimeoutStartSec=infinity \
    StandardOutput=append:/var/log/containerd "ExecStart=$(command -v containerd) --config $settings/containerd.toml"
service kubelet containerd.service "ExecStart=$settings/kubelet --config $settings/kubelet.json \
    --kubeconfig $settings/kubeconfig --root-dir $KUBELET_DIR --cert-dir /var/lib/pki --node-ip 192.0.2.130 \
    --housekeeping-interval 1m"
# The tests' pods ignore SIGTERM, and a reboot would wait 90 seconds for them.
printf '[Manager]\nDefaultTimeoutStopSec=10s\n' >/etc/systemd/system.conf
systemctl daemon-reload

systemctl start containerd
if [ ! -e /var/lib/imported ]; then
    for archive in "$settings"/*.tar; do ctr --namespace k8s.io images import "$archive"; done
    while read -r image alias; do ctr --namespace k8s.io images tag "$image" "$alias"; done <"$settings/aliases"
    touch /var/lib/imported
fi

# Kubernetes' storage suite logs in to stop the kubelet, and to look at the node's mounts.
if [ -f "$settings/ssh.pub" ]; then
    mkdir -p /run/suite/.ssh /etc/dropbear
    echo 'suite:*:0:0::/run/suite:/bin/sh' >>/etc/passwd
    echo "command=\"$PWD/tests/cluster/e2e/login.sh\" $(cat "$settings/ssh.pub")" >/run/suite/.ssh/authorized_keys
    dropbear -R -s -p 192.0.2.130:22
fi

systemctl start kubelet
# For the tests to pull disks and look at the host, over the tap device that only their namespace has.
LVM_SUPPRESS_FD_WARNINGS=1 exec socat -t 3600 TCP-LISTEN:7000,bind=192.0.2.130,fork EXEC:sh,nofork,stderr
