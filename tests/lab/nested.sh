#!/bin/sh
# In the guest: make what a tenant may keep in a raw volume, as files of 4 MiB in the directory $1.
# `array` is a member of an md array that holds the group in_array, and `group` is a disk of the group in_volume.
set -eu
mkdir -p "$1"
cd "$1"
truncate --size=4M array group

fill() {
    vgcreate --quiet --physicalextentsize=64k "$1" "$2"
    # The host activates a new group once, and must find it empty.
    udevadm settle
    while systemctl --quiet is-active "lvm-activate-$1"; do sleep 0.1; done
    lvcreate --quiet --activate=n --zero=n --extents=1 --name=theirs "$1"
}

loop=$(losetup --find --show array)
mdadm --create /dev/md/nested --quiet --run --force --level=1 --raid-devices=1 --bitmap=none --data-offset=1M "$loop"
udevadm settle
fill in_array /dev/md/nested
udevadm settle
mdadm --stop --quiet /dev/md/nested
losetup --detach "$loop"

loop=$(losetup --find --show group)
udevadm settle
fill in_volume "$loop"
udevadm settle
losetup --detach "$loop"
udevadm settle
# The host has never seen them.
systemctl reset-failed
rm -f /run/lvm/*/in_array /run/lvm/*/in_volume /etc/lvm/backup/in_array /etc/lvm/backup/in_volume
grep -rlE 'in_(array|volume)' /run/lvm/pvs_online | xargs rm -f
