"""Groups and drivers for one test, and taking them down again."""

import hashlib
import itertools
import os
import random
import tempfile
from pathlib import Path

from tests.lab import disks
from tests.lab.disks import VolumeGroup, run
from tests.lab.driver import Driver
from tests.pools import LINEAR

_serial = itertools.count()


class Rig:
    def __init__(self):
        self.directory = Path(tempfile.mkdtemp())
        self.drivers = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for driver in self.drivers:
            driver.stop()
        for point in reversed(self.mounts()):
            run("umount", point)
        disks.remove_everything()

    def group(self, *extents, options=(), create=True, name=None):
        # The dash is doubled in device names, which is worth meeting in every test.
        return VolumeGroup(name or f"lab-{next(_serial)}", extents, *options, create=create)

    def driver(self, classes, start=True, **options):
        self.drivers.append(Driver(self.directory / str(len(self.drivers)), classes, **options))
        return self.drivers[-1].start() if start else self.drivers[-1]

    def serve(self, *extents, layout=LINEAR, **settings):
        """A group, and a driver with one class on it."""
        group = self.group(*extents)
        return group, self.driver({"main": class_on(group, layout, **settings)})

    def mounts(self):
        fields = (line.split(b" ")[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
        points = (field.decode("unicode_escape").encode("latin-1").decode() for field in fields)
        return [point for point in points if point.startswith(str(self.directory))]


def class_on(group, layout=LINEAR, **settings):
    return {"volumeGroup": group.name, "layout": layout, "maxVolumes": 4} | settings


def lv_of(group, id_):
    return f"{group.name}/{id_.partition('.')[0]}"


def device_of(group, id_):
    run("lvm", "lvchange", "-ay", "-K", lv_of(group, id_))
    return Path("/dev", lv_of(group, id_))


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
