#!/bin/sh
# SCSI disks in the guest, whose contents are on the lab's own disk and so outlive a boot.
#   scsi.sh make NAME OFFSET_MIB SIZE_MIB | pull NAME | plug NAME | destroy NAME
# udev links each as /dev/disk/by-id/scsi-NAME.
set -eu
name=$2
target=/sys/kernel/config/target
store=$target/core/iblock_0/$name
port=$target/loopback/naa.5$(echo "$name" | md5sum | cut -c-15)/tpgt_1

host() { cut -d: -f1 "$port/address"; }

case $1 in
make)
    if [ ! -d $target ]; then
        modprobe -d /run/kernel -a target_core_iblock tcm_loop sd_mod
        mountpoint -q /sys/kernel/config || mount -t configfs configfs /sys/kernel/config
        # A disk's model is its name.
        mkdir -p /run/udev/rules.d
        echo 'SUBSYSTEM=="block", ENV{DEVTYPE}=="disk", ENV{ID_VENDOR}=="LIO-ORG", SYMLINK+="disk/by-id/scsi-$env{ID_MODEL}"' \
            >/run/udev/rules.d/61-lab.rules
        udevadm control --reload
    fi
    # The platters. By this UUID, LVM and blkid take them for a private part of a volume, and do not read them.
    dmsetup create "platters_$name" --uuid "LVM-lab-$name" --table "0 $(($4 << 11)) linear $LAB_DISK $(($3 << 11))"
    mkdir -p "$store" "$port/lun/lun_0"
    echo "udev_path=/dev/mapper/platters_$name" >"$store/control"
    echo 1 >"$store/enable"
    echo "$name" >"$store/wwn/product_id"
    echo "$name" | md5sum | cut -c-32 >"$store/wwn/vpd_unit_serial"
    echo naa.5000000000000001 >"$port/nexus"
    ln -s "$store" "$port/lun/lun_0/disk"
    ;;
pull)
    device=/sys/block/$(basename "$(readlink "/dev/disk/by-id/scsi-$name")")/device
    echo offline >"$device/state"
    echo 1 >"$device/delete"
    ;;
plug)
    echo '- - -' >"/sys/class/scsi_host/host$(host)/scan"
    ;;
destroy)
    rm "$port/lun/lun_0/disk"
    rmdir "$port/lun/lun_0" "$port" "${port%/*}" "$store"
    dmsetup remove --retry "platters_$name"
    ;;
esac
udevadm settle
