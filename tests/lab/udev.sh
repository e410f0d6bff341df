# Start udev in the guest, with Debian's rules for block devices and the rule that Headroom ships.
# Mounts hide the host's own rules.
mkdir -p /run/udev/rules.d /run/stock-rules /etc/udev
mount -t tmpfs tmpfs /etc/udev
mkdir /etc/udev/rules.d
(
    cd /usr/lib/udev/rules.d
    cp 50-udev-default.rules 55-dm.rules 56-lvm.rules 60-block.rules 60-persistent-storage.rules \
        60-persistent-storage-dm.rules 64-btrfs.rules 64-btrfs-dm.rules 64-ext4.rules 64-xfs.rules \
        69-lvm.rules 95-dm-notify.rules /run/stock-rules
)
cp .lab/bin/quick-dmsetup /run
sed -i -E 's,(/usr)?/sbin/dmsetup (udevflags|udevcomplete|splitname),/run/quick-dmsetup \2,' /run/stock-rules/*
mount --bind /run/stock-rules /usr/lib/udev/rules.d
find csi_driver -name '*.rules' -exec cp {} /etc/udev/rules.d \;
python -I -S tests/lab/udevd.py >/run/udev.log 2>&1
# As at a boot, udev is told of the device that was there before it.
echo add >/sys/class/misc/device-mapper/uevent
