"""Groups and drivers for one test, and taking them down again."""

import hashlib
import itertools
import os
import random
import shutil
import tempfile
from pathlib import Path

from tests.lab import disks, shutdown
from tests.lab.disks import BlankGroup, VolumeGroup, run
from tests.lab.driver import Driver
from tests.lab.setting import UDEV
from tests.lab.tenant import Tenant
from tests.pools import LINEAR

STATE = Path(os.environ["HEADROOM_STATE_DIR"])
RECORDS = STATE / "groups"
SECRETS = {"passphrase": "the first one, été"}
_LEAST_SYNC_RATE = Path("/proc/sys/dev/raid/speed_limit_min")
_serial = itertools.count()


class Rig:
    def __init__(self):
        self.directory = Path(tempfile.mkdtemp())
        self.drivers, self.tenants = [], []
        self._older_processes = set(shutdown.processes())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._shut_down(keep=set())
        shutdown.detach_loops()
        disks.give_back()
        self.clear_records()
        if self.tenants:
            _LEAST_SYNC_RATE.write_text("1000")

    def clear_records(self):
        # Either would keep a later test's driver from making a group of the same name.
        for file in (*STATE.glob("*"), *Path("/etc/lvm/backup").glob("*")):
            if file.is_dir():
                shutil.rmtree(file)
            else:
                file.unlink(missing_ok=True)

    def reboot(self, driver, meanwhile=None):
        """Stop every driver, and lose all mounts and active volumes. Then start this driver again.
        A disk that has failed stays so; one that hangs works again. Tenants stay stopped."""
        self.power_off()
        if meanwhile:
            meanwhile()
        return driver.start()

    def power_off(self):
        self._shut_down(keep=disks.disk_names())

    def _shut_down(self, keep):
        for tenant in self.tenants:
            tenant.cut_off()
        running = {driver.pid for driver in self.drivers if driver.running}
        shutdown.end_processes(running, self._older_processes, self.mounts)
        for driver in self.drivers:
            driver.stop()
        for tenant in self.tenants:
            tenant.stop()
        shutdown.unmount(self.mounts())
        shutdown.remove_mappings(keep)

    def group(self, *extents, options=(), create=True, name=None, sector_bytes=512, noisy=False):
        # The dash is doubled in device names, which is worth meeting in every test.
        name = name or f"lab-{next(_serial)}"
        return VolumeGroup(name, extents, *options, create=create, sector_bytes=sector_bytes, noisy=noisy)

    def blank_group(self, *extents, name=None):
        """Blank disks. A driver with `groups=group.listed` makes the group of them."""
        return BlankGroup(name or f"lab-{next(_serial)}", extents)

    def driver(self, classes, start=True, **options):
        self.drivers.append(Driver(self.directory / str(len(self.drivers)), classes, **options))
        return self.drivers[-1].start() if start else self.drivers[-1]

    def tenant(self, path, size, owner=0):
        """It writes to the first `size` bytes of this device or file, from now until it is stopped."""
        # Beside a tenant, the kernel would slow every sync down to 1 MB a second.
        _LEAST_SYNC_RATE.write_text("30000")
        self.tenants.append(Tenant(path, size, owner))
        return self.tenants[-1].start()

    def serve(self, *extents, layout=LINEAR, **settings):
        """A group, and a driver with one class on it."""
        group = self.group(*extents)
        driver = self.driver({"main": class_on(group, layout, **settings)})
        driver.secrets = SECRETS if settings.get("encrypted") else {}
        return group, driver

    def mounts(self):
        fields = (line.split(b" ")[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
        points = (field.decode("unicode_escape").encode("latin-1").decode() for field in fields)
        return [point for point in points if point.startswith(str(self.directory))]


def class_on(group, layout=LINEAR, **settings):
    return {"volumeGroup": group.name, "layout": layout, "maxVolumes": 4} | settings


def lv_of(group, id_):
    return f"{group.name}/{id_.partition('.')[0]}"


def node_of(group, id_):
    return Path("/dev/mapper", lv_of(group, id_).replace("-", "--").replace("/", "-"))


def device_of(group, id_):
    lv = lv_of(group, id_)
    run("lvm", "lvchange", "-ay", "-K", lv)
    disks.settle()  # The driver does not wait for udev to make this link.
    link = Path("/dev", lv)
    if UDEV and not link.exists():
        # One of udev's workers can remove the empty directory just as another makes the link in it.
        run("udevadm", "trigger", "--settle", node_of(group, id_))
    assert link.is_block_device()
    return link


def write(path, data, offset=0):
    """Write to a file or a device, and sync."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)
    try:
        assert os.pwrite(descriptor, data, offset) == len(data)
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    return data


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def checksum(path, size=-1):
    with Path(path).open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return hashlib.sha256(file.read(size)).hexdigest()


def fs_bytes(path):
    status = os.statvfs(path)
    return status.f_blocks * status.f_frsize
