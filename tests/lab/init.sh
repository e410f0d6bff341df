# The guest's first steps. The host's files are its root, read-only; all that it writes goes to memory or
# to the lab's disk. LAB_MODULES is a directory of this kernel's modules.
set -e
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /etc/lvm
mkdir -p /run/lock /run/tmp /run/kernel/lib
ln -s "$LAB_MODULES" /run/kernel/lib/modules
ln -s /proc/self/fd /dev/fd
modprobe -d /run/kernel -a dm-mod dm-raid dm-thin-pool dm-snapshot dm-delay loop raid1 raid10 raid456 ext4 xfs btrfs
cat >/etc/lvm/lvm.conf <<CONF
activation { udev_sync=0 udev_rules=0 monitoring=0 }
devices { obtain_device_list_from_udev=0 global_filter=["r|^$LAB_DISK\$|", "r|^/dev/loop|"] }
global { use_aio=0 }
backup { backup=0 archive=0 }
CONF
export TMPDIR=/run/tmp HOME=/run/tmp HYPOTHESIS_STORAGE_DIRECTORY=/run/tmp/hypothesis
set +e
