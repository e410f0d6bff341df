"""The mount table. A mount's device is the one that the kernel says it has, never one found by a path."""

import contextlib
import fcntl
import os
import re
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from csi_driver.host import mapper

_BTRFS_FS_INFO = 0x8400941F
_BTRFS_UUID = slice(16, 32)
_REMOVED = "//deleted"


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
    rows = _rows()
    return [_mount(row, rows) for row in rows.values()]


def at(point: Path) -> Mount | None:
    """The topmost mount at exactly this path."""
    rows = _rows()
    return next((_mount(row, rows) for row in reversed(rows.values()) if row.point == str(point)), None)


def _rows() -> dict[str, _Row]:
    def unescaped(field: bytes) -> str:
        return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field))

    rows = {}
    for line in Path("/proc/self/mountinfo").read_bytes().rstrip(b"\n").split(b"\n"):
        fields = line.split(b" ")
        row = _Row(*map(unescaped, (*fields[:6], fields[-3], fields[-1])))
        rows[row.id] = row
    return rows


def _mount(row: _Row, rows: dict[str, _Row]) -> Mount:
    point, is_stale = Path(row.point), False
    is_node = row.fs_type in ("devtmpfs", "tmpfs") and row.root != "/"
    if is_node:
        is_stale = bool(re.fullmatch(rf"/dm-\d+{_REMOVED}", row.root))
        device = None if is_stale else mapper.by_path(point)
    elif row.fs_type == "btrfs":
        device = _btrfs_device([each for each in rows.values() if each.number == row.number])
    else:
        device = mapper.by_number(_number(row.number))
    parent = rows.get(row.parent, row)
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


def _number(text: str) -> int:
    return os.makedev(*map(int, text.split(":")))


def _btrfs_device(rows: list[_Row]) -> mapper.Mapping | None:
    """Its device number is anonymous, so the filesystem is asked, at any mount that is not covered."""
    for row in rows:
        with contextlib.suppress(OSError):
            descriptor = os.open(row.point, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if f"mnt_id:\t{row.id}\n" not in Path(f"/proc/self/fdinfo/{descriptor}").read_text():
                    continue
                info = fcntl.ioctl(descriptor, _BTRFS_FS_INFO, bytes(1024))
            finally:
                os.close(descriptor)
            home = Path("/sys/fs/btrfs", str(uuid.UUID(bytes=info[_BTRFS_UUID])))
            numbers = (_number(file.read_text()) for file in sorted(home.glob("devices/*/dev")))
            return next(filter(None, map(mapper.by_number, numbers)), None)
    return None
