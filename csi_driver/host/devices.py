"""Finding block devices by pattern, and what the kernel and udev know of them. No disk is read."""

import contextlib
import fcntl
import glob
import re
import stat
import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from csi_driver.host import mapper, udev
from csi_driver.host.files import number_in, sysfs_entry, text_of

_BLOCK = Path("/sys/block")
# From linux/loop.h.
_LOOP_GET_STATUS = 0x4C05
_LOOP_STATUS = struct.Struct("=4Q200x")
# Of a device's `stat`: the sectors that were written, and those that were discarded.
_CHANGE_FIELDS = (6, 13)


class Holder(NamedTuple):
    kind: Literal["multipath", "md", "volume", "other"]
    name: str


@dataclass(frozen=True)
class Device:
    number: int
    # Of its directory in sysfs. Unlike a name or a number, it is not used again.
    inode: int
    # The kernel's own node, which is what commands get. A link may move.
    node: Path
    # As a pattern matched it, and made safe to print.
    path: str
    size_bytes: int
    # The logical volume that it is, or rests on. Nothing further is found out about such a device.
    volume: str = ""
    sector_bytes: int = 512
    read_only: bool = False
    suspended: bool = False
    is_partition: bool = False
    has_partitions: bool = False
    # For a partition, the kernel's name for the disk that it is on.
    drive: str = ""
    holders: tuple[Holder, ...] = ()
    # In any mount namespace, for the filesystems that show in sysfs.
    mounted: bool = False
    # The other devices that lead to the same disk.
    other_paths: tuple[str, ...] = ()
    claimed_by_multipath: bool = False
    awaits_udev: bool = False
    # It rises whenever this host changes the contents.
    writes: int = 0


class Backing(NamedTuple):
    """The file behind a loop device."""

    filesystem: int
    inode: int
    # Zero unless the file is a device's node.
    device: int
    offset: int


class Identity(NamedTuple):
    """One device, and no other that gets its name later."""

    # The kernel's.
    name: str
    # Of its directory in sysfs.
    inode: int

    @property
    def node(self) -> Path:
        return _node(self._entry)

    @property
    def is_here(self) -> bool:
        try:
            return self._entry.stat().st_ino == self.inode
        except OSError:
            return False

    def writes(self) -> int:
        return _writes(self._entry)

    @property
    def _entry(self) -> Path:
        return Path("/sys/class/block", self.name)


def identity_of(path: str) -> Identity | None:
    """None unless the path leads to a block device."""
    try:
        entry = sysfs_entry(Path(path).stat().st_rdev).resolve(strict=True)
        return Identity(entry.name, entry.stat().st_ino)
    except OSError:
        return None


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def number_of(path: str) -> int | None:
    """None unless the path leads to a block device."""
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_rdev if stat.S_ISBLK(status.st_mode) else None


def matching(pattern: str) -> dict[int, str]:
    """The first path of each block device that matches, by its number."""
    found: dict[int, str] = {}
    for path in sorted(glob.glob(pattern)):  # noqa: PTH207  (Path.glob also matches hidden names.)
        number = number_of(path)
        if number is not None and not _is_stale(Path(path), number):
            found.setdefault(number, path)
    return found


def _is_stale(path: Path, number: int) -> bool:
    """A node in /dev/mapper can outlive its device, whose number then goes to another."""
    if path.parent != Path("/dev/mapper") or path.is_symlink():
        return False
    mapping = mapper.by_number(number)
    return mapping is None or mapping.name != path.name


def drive_of(path: str) -> str:
    """The kernel's name for the disk that this partition is on. Empty for any other path."""
    number = number_of(path)
    return "" if number is None else _drive_under(sysfs_entry(number).resolve())


def size_of(path: str) -> int:
    """In bytes. Zero unless the path leads to a block device."""
    number = number_of(path)
    return 0 if number is None else int(text_of(sysfs_entry(number) / "size") or 0) * 512


def our_volume_under(path: str) -> str | None:
    """The name of the volume of Headroom's that this device is, or rests on."""
    with contextlib.suppress(OSError):  # It has gone.
        return our_volume_under_entry(sysfs_entry(Path(path).stat().st_rdev))
    return None


def our_volume_under_entry(entry: Path) -> str | None:
    """The same for a device's directory in sysfs. It raises if a loop device cannot be asked."""
    names = (text_of(volume / "dm/name") for volume in _volumes_under(entry))
    return next(filter(udev.OUR_DEVICE.fullmatch, names), None)


def active_volumes(prefix: str) -> list[str]:
    """The names of LVM's devices that begin so. A further dash would belong to the prefix's last word."""
    names = (text_of(entry / "dm/name") for entry in _BLOCK.glob("dm-*") if _is_volume(entry))
    return sorted(printable(name) for name in names if re.match(f"{re.escape(prefix)}[^-]", name))


class Scan:
    """One look at the host's devices. What concerns them all is found out once, and only if it is needed."""

    def device(self, number: int, path: str) -> Device | None:
        """None if it has gone."""
        try:
            return self._device(number, printable(path))
        except (OSError, ValueError):
            return None

    def _device(self, number: int, path: str) -> Device:
        entry = sysfs_entry(number).resolve(strict=True)
        basics = number, entry.stat().st_ino, _node(entry), path, int((entry / "size").read_text()) * 512
        if volume := next(_volumes_under(entry), None):
            return Device(*basics, volume=printable(text_of(volume / "dm/name")) or volume.name)
        disk = _whole(entry)
        properties = udev.properties_of(entry) if udev.is_running() else {}
        of_disk = udev.properties_of(disk) if udev.is_running() else {}
        numbers = number, number_in(text_of(disk / "dev"))
        loops = (Holder("other", name) for name, backing in self._loops.items() if backing.device in numbers)
        holders = {holder for each in (entry, disk) for holder in map(_holder, (each / "holders").iterdir())}
        return Device(
            *basics,
            sector_bytes=int((disk / "queue/logical_block_size").read_text()),
            read_only=(entry / "ro").read_text().strip() != "0",
            suspended=text_of(entry / "dm/suspended") == "1",
            is_partition=bool(drive := _drive_under(entry)),
            drive=drive,
            has_partitions=any(entry.glob(f"{glob.escape(entry.name)}*/partition")),
            holders=(*sorted(holders), *loops),
            mounted=not self._mounted.isdisjoint((entry.name, disk.name)),
            other_paths=tuple(
                str(_node(other))
                for paths in self._paths_by_identity.values()
                if disk.name in (each.name for each in paths)
                for other in paths
                if other.name != disk.name
            ),
            claimed_by_multipath=(of_disk or {}).get("DM_MULTIPATH_DEVICE_PATH", "0") != "0",
            awaits_udev=properties is None,
            writes=_writes(entry),
        )

    @cached_property
    def _mounted(self) -> set[str]:
        patterns = ("ext4/*", "xfs/*", "f2fs/*", "btrfs/*/devices/*")
        return {entry.name for pattern in patterns for entry in Path("/sys/fs").glob(pattern)}

    @cached_property
    def _loops(self) -> dict[str, Backing]:
        found = {}
        for bound in sorted(_BLOCK.glob("loop*/loop")):
            with contextlib.suppress(OSError):
                found[bound.parent.name] = backing_of(bound.parent)
        return found

    @cached_property
    def _paths_by_identity(self) -> dict[object, list[Path]]:
        found: defaultdict[object, list[Path]] = defaultdict(list)
        for entry in sorted(_BLOCK.iterdir()):
            if entry.name in self._loops:
                found[self._loops[entry.name]].append(entry)
            # NVMe's own multipath hides the paths, and shows one device for them all.
            elif not entry.name.startswith("dm-") and text_of(entry / "hidden") != "1":
                found[text_of(entry / "wwid") or text_of(entry / "device/wwid") or entry].append(entry)
        return found


def _node(entry: Path) -> Path:
    return Path("/dev", entry.name.replace("!", "/"))


def _whole(entry: Path) -> Path:
    return entry.parent if (entry / "partition").exists() else entry


def _drive_under(entry: Path) -> str:
    """Empty unless it is a partition. The second kind is what kpartx makes on a mapped device."""
    if (entry / "partition").exists():
        return entry.parent.name
    is_mapped_partition = re.match(r"part\d+-", text_of(entry / "dm/uuid"))
    return next((each.name for each in entry.glob("slaves/*")), entry.name) if is_mapped_partition else ""


def _writes(entry: Path) -> int:
    counts = text_of(entry / "stat").split()
    return sum(int(counts[field]) for field in _CHANGE_FIELDS if field < len(counts))


def _is_volume(entry: Path) -> bool:
    return text_of(entry / "dm/uuid").startswith("LVM-")


def _volumes_under(entry: Path) -> Iterator[Path]:
    """The kubelet puts a loop device on each raw block volume, and sysfs does not link the two."""
    disk = _whole(entry.resolve())
    if _is_volume(disk):
        yield disk
    for lower in disk.glob("slaves/*"):
        yield from _volumes_under(lower)
    if (disk / "loop").exists():
        backing = backing_of(disk)
        if backing.device:
            yield from _volumes_under(sysfs_entry(backing.device))
        else:  # A file in the host's own filesystems is the administrator's, even if those are on LVM.
            under = _volumes_under(sysfs_entry(backing.filesystem))
            yield from (each for each in under if udev.OUR_DEVICE.fullmatch(text_of(each / "dm/name")))


def backing_of(loop: Path) -> Backing:
    with _node(loop).open("rb", buffering=0) as file:
        return Backing(*_LOOP_STATUS.unpack(fcntl.ioctl(file, _LOOP_GET_STATUS, bytes(_LOOP_STATUS.size))))


def _holder(entry: Path) -> Holder:
    name = printable(text_of(entry / "dm/name") or entry.name)
    if text_of(entry / "dm/uuid").startswith("mpath-"):
        return Holder("multipath", name)
    return Holder("volume" if _is_volume(entry) else "md" if (entry / "md").exists() else "other", name)
