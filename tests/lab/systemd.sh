# Become systemd, with Debian's own units, udev rules and lvm.conf, and none of Headroom's.
# A service then runs LAB_COMMAND.

# Mounts hide the units, rules and settings of the machine that runs the lab.
for directory in lib/systemd lib/udev/rules.d; do
    stock=
    for layer in $LAB_LAYERS; do
        [ ! -d ".lab/layers/$layer/usr/$directory" ] || stock=$stock.lab/layers/$layer/usr/$directory:
    done
    mount -t overlay -o "lowerdir=$stock/run/state/empty" stock "/usr/$directory"
done
mkdir -p /etc/systemd /etc/udev
for directory in /etc/systemd /etc/udev /usr/lib/systemd/system-generators /var/log; do
    mount -t tmpfs -o mode=755 tmpfs $directory
done
mkdir /etc/systemd/system /etc/udev/rules.d
rm -rf /etc/fstab /etc/mdadm /etc/machine-id /etc/hostname
echo 1ab00000000000000000000000000001 >/etc/machine-id
echo lab >/etc/hostname
systemd-sysusers debian-udev.conf 2>/dev/null
# The checkout may be there.
ln -s /dev/null /etc/systemd/system/tmp.mount

export -p >/run/lab.variables
# Of a boot, only what concerns disks is started.
storage="systemd-journald.service systemd-udevd.service systemd-udev-trigger.service dm-event.socket
    lvm2-lvmpolld.socket lvm2-monitor.service blk-availability.service"
cat >/etc/systemd/system/lab.service <<UNIT
[Unit]
DefaultDependencies=no
Wants=$(echo $storage)
After=$(echo $storage)
Conflicts=shutdown.target
Before=shutdown.target
FailureAction=poweroff-force

[Service]
WorkingDirectory=$PWD
ExecStartPre=/usr/bin/udevadm settle
ExecStart=/bin/sh -c '. /run/lab.variables; . $LAB_COMMAND'
StandardOutput=tty
TasksMax=infinity
IgnoreSIGPIPE=no
UNIT
# The machine that runs the lab may be a container, and its root says so.
exec env -i container= /usr/lib/systemd/systemd --unit=lab.service --show-status=no
