"""Disks and volume groups for tests, carved out of the lab's one disk."""

import json
import os
import random
import subprocess
from pathlib import Path
from typing import ClassVar, NamedTuple

from tests.lab.setting import UDEV
from tests.pools import EXTENT, MIB

if "LAB_DISK" not in os.environ:
    raise RuntimeError("this runs only inside the lab: python -m tests.lab COMMAND")

LAB_DISK = os.environ["LAB_DISK"]


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout


def dmsetup(*arguments):
    return run("dmsetup", *arguments, env=os.environ | ({} if UDEV else {"DM_DISABLE_UDEV": "1"}))


def settle():
    """Wait until udev has handled every event so far."""
    if UDEV:
        run("udevadm", "settle")


def lvs(*arguments, fields="lv_name"):
    output = run("lvm", "lvs", "--reportformat=json", "--units=b", "--nosuffix", "-o", fields, *arguments)
    return json.loads(output)["report"][0]["lv"]


def mapped_devices():
    return {file.read_text().strip() for file in Path("/sys/block").glob("dm-*/dm/name")}


class Counts(NamedTuple):
    read: int
    written: int


class Disk:
    """A window on the lab's disk, which can be made to fail, hang or crawl."""

    next_offset = MIB
    made: ClassVar = []

    def __init__(self, size_bytes, sector_bytes=512, prefix=""):
        self.offset, self.size_bytes = Disk.next_offset, size_bytes
        Disk.next_offset += -(-size_bytes // MIB) * MIB
        Disk.made.append(self)
        self.name = f"{prefix}disk{len(Disk.made)}"
        self.path = f"/dev/mapper/{self.name}"
        self._window = f"{LAB_DISK} {self.offset // 512}"
        if sector_bytes != 512:
            part = ["--offset", self.offset, "--sizelimit", size_bytes, "--sector-size", sector_bytes]
            loop = run("losetup", "--find", "--show", "--direct-io=on", *part, LAB_DISK).strip()
            self._window = f"{loop} 0"
        self.dead_names = []
        self._plug()

    def _plug(self):
        self._dmsetup("create", "--table", f"0 {self.size_bytes // 512} linear {self._window}")

    def _dmsetup(self, verb, *arguments):
        dmsetup(verb, self.name, *arguments)

    def _become(self, target):
        self._dmsetup("reload", "--table", f"0 {self.size_bytes // 512} {target}")
        self._dmsetup("resume", "--nolockfs")

    def fail(self):
        self._become("error")

    def spoil(self, offset, length, target="error"):
        """Bad sectors. The rest of the disk works."""
        device, start = self._window.split()
        first, end, size = offset // 512, (offset + length) // 512, self.size_bytes // 512
        table = f"0 {first} linear {self._window}\n{first} {end - first} {target}\n"
        table += f"{end} {size - end} linear {device} {int(start) + end}\n"
        run("dmsetup", "reload", self.name, input=table)
        self._dmsetup("resume", "--nolockfs")

    def fail_slowly(self, offset, length, milliseconds):
        """Writes to these sectors fail after so long, as on a disk that retries. Reads work."""
        self.dead_names.append(f"{self.name}_dead{len(self.dead_names)}")
        dmsetup("create", self.dead_names[-1], "--table", f"0 {length // 512} error")
        device, start = self._window.split()
        good = f"{device} {int(start) + offset // 512} 0"
        self.spoil(offset, length, f"delay {good} /dev/mapper/{self.dead_names[-1]} 0 {milliseconds} {good}")

    def wear(self, offset):
        """A sector that cannot be read until it is written."""
        run("modprobe", "-d", "/run/kernel", "dm-dust")
        self._become(f"dust {self._window} 512")
        # The target counts from the start of the device under it.
        self._dmsetup("message", "0", "addbadblock", (self.offset + offset) // 512)
        self._dmsetup("message", "0", "enable")

    def crawl(self, write_milliseconds):
        self._become(f"delay {self._window} 0 {self._window} {write_milliseconds}")

    def hang(self):
        self._dmsetup("suspend", "--nolockfs")

    def recover(self):
        self._become(f"linear {self._window}")

    def replug(self):
        """Return at the same path, under another device number. What had the old device open keeps it,
        and gets only errors from it."""
        self.fail()
        self.dead_names.append(f"{self.name}_dead{len(self.dead_names)}")
        self._dmsetup("rename", self.dead_names[-1])
        self._plug()

    def fill_with_noise(self, blank_ends=False):
        """On zeros, missing parity and legs that were never synchronised look right. No two disks, and no two
        MiB of one, get the same bytes. The driver takes a disk only if it has `blank_ends`."""
        margin = 4 * MIB * blank_ends
        with Path(self.path).open("r+b", buffering=0) as file:
            for at in (0, self.size_bytes - margin):
                os.pwrite(file.fileno(), bytes(margin), at)
        self.write_noise(margin, self.size_bytes - margin)
        return self

    def write_noise(self, start, end):
        noise = memoryview(random.Random(self.name).randbytes(2 * MIB))
        with Path(self.path).open("r+b", buffering=0) as file:
            for at in range(start, end, MIB):
                shift = at // MIB * 4099 % MIB
                os.pwrite(file.fileno(), noise[shift : shift + MIB], at)
            os.fsync(file.fileno())

    def use_first_extent(self):
        """Leave bytes there, so that a create has to look for signatures."""
        with Path(self.path).open("r+b") as file:
            file.seek(MIB)
            file.write(b"used")
            os.fsync(file.fileno())

    def counts(self):
        """The bytes that the kernel has read from it, and written to it or zeroed."""
        fields = self._statistics()
        return Counts(int(fields[2]) * 512, int(fields[6]) * 512)

    def discarded_bytes(self):
        return int(self._statistics()[13]) * 512

    def _statistics(self):
        number = Path(self.path).stat().st_rdev
        return Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}/stat").read_text().split()

    def holds(self, pattern):
        """Whether these bytes, which must fit a sector, are anywhere on the disk."""
        with Path(self.path).open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return any(pattern in block for block in iter(lambda: file.read(4 * MIB), b""))


def disk_of(extents, sector_bytes=512, prefix=""):
    """LVM's label and metadata take the first MiB."""
    return Disk(extents * EXTENT + MIB, sector_bytes, prefix)


def used_disk_of(extents):
    """One that the driver takes for blank, with noise between its ends."""
    return disk_of(extents).fill_with_noise(blank_ends=True)


class VolumeGroup:
    def __init__(self, name, extents, *options, create=True, sector_bytes=512, noisy=False):
        self.name = name
        self.disks = [disk_of(count, sector_bytes) for count in extents]
        for disk in self.disks if noisy else ():
            disk.fill_with_noise()
        if create:
            run("lvm", "vgcreate", *options, name, *(disk.path for disk in self.disks))

    def add_disk(self, extents, sector_bytes=512):
        self.disks.append(disk_of(extents, sector_bytes))
        run("lvm", "vgextend", self.name, self.disks[-1].path)
        return self.disks[-1]

    def add_foreign(self, name, extents, *where):
        run("lvm", "lvcreate", "-y", "-an", "-Zn", "-l", extents, "-n", name, self.name, *where)

    def soil_the_free_space(self):
        """As an administrator's volume does that comes and goes. The group has extents of the usual size."""
        self.add_foreign("passing", "100%FREE")
        by_path = {disk.path: disk for disk in self.disks}
        for row in lvs(f"{self.name}/passing", fields="seg_pe_ranges"):
            path, _, extents = row["seg_pe_ranges"].rpartition(":")
            first, last = map(int, extents.split("-"))
            by_path[path].write_noise(MIB + first * EXTENT, MIB + (last + 1) * EXTENT)
        run("lvm", "lvremove", "-y", f"{self.name}/passing")

    def sequence(self):
        return int(run("lvm", "vgs", "--noheadings", "-o", "vg_seqno", self.name))

    def volumes(self):
        return {row["lv_name"] for row in lvs(self.name)}

    def check_legs_apart(self):
        """Law 6, from LVM's own listing and not through the driver's reading of it."""
        legs = {}
        for row in lvs("--all", self.name, fields="lv_name,devices"):
            name = row["lv_name"].strip("[]")
            for stripe, device in enumerate(row["devices"].split(",")):
                if device.startswith("/"):
                    volume, _, part = name.replace("_rmeta_", "_rimage_").partition("_rimage_")
                    legs.setdefault((volume, device.partition("(")[0]), set()).add(part or stripe)
        assert all(len(each) == 1 for each in legs.values()), legs


class BlankGroup(VolumeGroup):
    """One for the driver to make. `listed` is its part of `volumeGroups`, and matches only its own disks."""

    def __init__(self, name, extents):
        super().__init__(name, (), create=False)
        self.pattern = f"/dev/mapper/{name}_disk*"
        self.listed = {name: {"disks": [self.pattern]}}
        for count in extents:
            self.plug(count)

    def plug(self, extents, sector_bytes=512):
        """A further blank disk that matches."""
        self.disks.append(disk_of(extents, sector_bytes, prefix=f"{self.name}_"))
        return self.disks[-1]


def disk_names():
    """The mapped devices that stand for hardware."""
    return {name for disk in Disk.made for name in (disk.name, *disk.dead_names)}


def give_back():
    """Give the space of every disk back to the host. Their devices must be gone."""
    Disk.made.clear()
    Path(os.environ["LAB_FREED"]).write_text(f"{Disk.next_offset}\n")
