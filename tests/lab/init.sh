# The guest's first steps. The host's files are its root, read-only; all that it writes goes to memory or
# to the lab's disk. LAB_MODULES is a directory of this kernel's modules, and LAB_COMMAND the script to run.
set -e
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t tmpfs tmpfs /run
mkdir -p /run/lock /run/tmp /run/kernel/lib /run/etc/changes /run/etc/work
ln -s "$LAB_MODULES" /run/kernel/lib/modules
ln -s /proc/self/fd /dev/fd
modprobe -d /run/kernel -a overlay loop dm-mod dm-raid dm-thin-pool dm-snapshot dm-mirror dm-delay \
    raid1 raid10 raid456 ext4 xfs btrfs cbc hmac ecb xts dm-crypt

# Debian's storage programs and their settings, over the host's.
usr= etc=
for layer in $LAB_LAYERS; do
    usr=$usr.lab/layers/$layer/usr: etc=$etc.lab/layers/$layer/etc:
done
mount -t overlay -o "lowerdir=$etc/etc,upperdir=/run/etc/changes,workdir=/run/etc/work" etc /etc
mount -t overlay -o "lowerdir=$usr/usr" usr /usr
mkdir -p /etc/lvm
mount -t tmpfs tmpfs /etc/lvm
# For the driver's records, which it refuses to keep on a tmpfs.
export HEADROOM_STATE_DIR=/run/state/mounted
mkdir -p $HEADROOM_STATE_DIR /run/state/empty /run/state/changes /run/state/work
mount -t overlay -o lowerdir=/run/state/empty,upperdir=/run/state/changes,workdir=/run/state/work \
    state $HEADROOM_STATE_DIR

export TMPDIR=/run/tmp HOME=/run/tmp HYPOTHESIS_STORAGE_DIRECTORY=/run/tmp/hypothesis
[ "$HEADROOM_LAB_PROFILE" = bare ] || cp -R ".lab/layers/${LAB_LAYERS%% *}/etc/lvm" /etc
[ "$HEADROOM_LAB_PROFILE" != systemd ] || exec sh -e tests/lab/systemd.sh

# LVM must not find the tests' disks a second time, through the devices that they are carved from.
# The rest is for speed: ending asynchronous I/O, and locking memory, each take longer than most commands.
filter="global_filter=[\"r|^$LAB_DISK\$|\", \"r|^/dev/loop|\"]"
memory="reserved_memory=0 reserved_stack=0"
if [ "$HEADROOM_LAB_PROFILE" = udev ]; then
    sed -i -e "/^devices {/a $filter" -e '/^global {/a use_aio=0' -e "/^activation {/a $memory" /etc/lvm/lvm.conf
    . tests/lab/udev.sh
else
    cat >/etc/lvm/lvm.conf <<CONF
activation { udev_sync=0 udev_rules=0 monitoring=0 $memory }
devices { obtain_device_list_from_udev=0 $filter }
global { use_aio=0 }
backup { backup=0 archive=0 }
CONF
fi
set +e
. "$LAB_COMMAND"
