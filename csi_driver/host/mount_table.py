"""The mount table. A mount's device is the one that the kernel says it has, never one found by a path."""

import contextlib
import fcntl
import os
import re
import uuid
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from csi_driver.host import devices, files, mapper

_BTRFS_FS_INFO = 0x8400941F
_BTRFS_UUID = slice(16, 32)
_BTRFS = b" - btrfs "
_REMOVED = "//deleted"
_TO_ESCAPE = re.compile(rb"[ \t\n\\]")
_ESCAPED = re.compile(rb"\\([0-7]{3})")


@dataclass(frozen=True)
class Mount:
    point: Path
    fs_type: str
    # The device-mapper device whose filesystem, or whose node, is mounted here.
    device: mapper.Mapping | None
    is_node: bool
    options: frozenset[str]
    # Those of the filesystem, which all its mounts share.
    fs_options: frozenset[str]
    # The directory or file that it covers, as a filesystem's number and a path in that. Where a directory
    # above is bound elsewhere, one mount is listed at two points, with the same site.
    site: tuple[str, Path]
    # It is the node of a device that has been removed. Its number may be another device's by now.
    is_stale: bool

    @property
    def read_only(self) -> bool:
        return "ro" in self.options


class _Row(NamedTuple):
    id: str
    parent: str
    number: str
    root: str
    point: str
    options: str
    fs_type: str
    fs_options: str


def table() -> list[Mount]:
    listing = _Listing()
    return [_mount(row, listing) for row in listing.rows_with(b" - ")]


def at(point: Path) -> Mount | None:
    """The topmost mount at exactly this path."""
    listing = _Listing()
    row = listing.top_at(str(point))
    return _mount(row, listing) if row else None


def of_devices(numbers: Set[int]) -> list[Mount]:
    """The mounts of these devices' filesystems, and of their nodes."""
    listing = _Listing()
    rows = listing.rows_with(*map(_number_field, numbers), _BTRFS, b" - devtmpfs ", b" - tmpfs ")
    mounts = (_mount(row, listing) for row in rows if _may_be_of(row, numbers))
    return [mount for mount in mounts if mount.device and mount.device.number in numbers]


def filesystems_on(number: int) -> list[Mount]:
    """The mounts of this device's filesystem that no other covers."""
    listing, mounts = _Listing(), []
    for row in listing.rows_with(_number_field(number), _BTRFS):
        if _may_be_of(row, {number}) and listing.top_at(row.point) == row:
            mounts.append(_mount(row, listing))
    return [mount for mount in mounts if mount.device and mount.device.number == number]


class _Listing:
    """The table at one moment. A node can have thousands of mounts, so only the wanted lines are parsed."""

    def __init__(self) -> None:
        with Path("/proc/self/mountinfo").open("rb", buffering=0) as file:
            self._text = b"\n" + file.readall()
        self._devices: dict[str, mapper.Mapping | None] = {}
        self._parents: dict[str, list[_Row]] = {}

    def rows_with(self, *texts: bytes) -> list[_Row]:
        """Those whose lines hold any of these, in the table's order."""
        starts = set()
        for text in texts:
            at = -1
            while (at := self._text.find(text, at + 1)) >= 0:
                starts.add(self._text.rfind(b"\n", 0, at + 1) + 1)
        lines = (self._text[start : self._text.index(b"\n", start)].split(b" ") for start in sorted(starts))
        return [_Row(*map(_unescaped, (*fields[:6], fields[-3], fields[-1]))) for fields in lines]

    def top_at(self, point: str) -> _Row | None:
        field = _TO_ESCAPE.sub(lambda match: b"\\%03o" % match[0][0], os.fsencode(point))
        return next((row for row in reversed(self.rows_with(b" %b " % field)) if row.point == point), None)

    def parent_of(self, row: _Row) -> _Row:
        if row.parent not in self._parents:
            self._parents[row.parent] = self.rows_with(f"\n{row.parent} ".encode())
        return next(iter(self._parents[row.parent]), row)

    def device_of(self, row: _Row) -> mapper.Mapping | None:
        """For the mount of a filesystem."""
        if row.number not in self._devices:
            number = files.number_in(row.number)
            if row.fs_type == "btrfs":
                same = (each for each in self.rows_with(_number_field(number)) if each.number == row.number)
                self._devices[row.number] = _btrfs_device(list(same))
            else:
                self._devices[row.number] = mapper.by_number(number)
        return self._devices[row.number]


def _unescaped(field: bytes) -> str:
    return os.fsdecode(_ESCAPED.sub(lambda match: bytes([int(match[1], 8)]), field))


def _number_field(number: int) -> bytes:
    return f" {os.major(number)}:{os.minor(number)} ".encode()


def _is_node(row: _Row) -> bool:
    return row.fs_type in ("devtmpfs", "tmpfs") and row.root != "/"


def _may_be_of(row: _Row, numbers: Set[int]) -> bool:
    """A quick look. Only btrfs has to be asked at length."""
    if _is_node(row):
        return devices.number_of(row.point) in numbers
    return row.fs_type == "btrfs" or files.number_in(row.number) in numbers


def _mount(row: _Row, listing: _Listing) -> Mount:
    point, is_stale = Path(row.point), False
    is_node = _is_node(row)
    if is_node:
        is_stale = bool(re.fullmatch(rf"/dm-\d+{_REMOVED}", row.root))
        device = None if is_stale else mapper.by_path(point)
    else:
        device = listing.device_of(row)
    parent = listing.parent_of(row)
    return Mount(
        point,
        row.fs_type,
        device,
        is_node and device is not None,
        frozenset(row.options.split(",")),
        frozenset(row.fs_options.split(",")),
        (parent.number, Path(parent.root, os.path.relpath(point, parent.point))),
        is_stale,
    )


def _btrfs_device(rows: list[_Row]) -> mapper.Mapping | None:
    """Its device number is anonymous, so the filesystem is asked, at any mount that is not covered."""
    for row in rows:
        with contextlib.suppress(OSError), files.opened_directory(row.point) as descriptor:
            if f"mnt_id:\t{row.id}\n" in Path(f"/proc/self/fdinfo/{descriptor}").read_text():
                return next(iter(devices_under(descriptor, "btrfs")), None)
    return None


def devices_under(descriptor: int, fs_type: str) -> list[mapper.Mapping]:
    """An open directory itself is asked, as a path can come to lead elsewhere."""
    if fs_type == "btrfs":
        info = fcntl.ioctl(descriptor, _BTRFS_FS_INFO, bytes(1024))
        home = Path("/sys/fs/btrfs", str(uuid.UUID(bytes=info[_BTRFS_UUID])))
        numbers = [files.number_in(file.read_text()) for file in sorted(home.glob("devices/*/dev"))]
    else:
        numbers = [os.fstat(descriptor).st_dev]
    return list(filter(None, map(mapper.by_number, numbers)))
