"""Reading LVM's labels and metadata straight from the disks. Nothing here writes, or takes a lock.

A disk's label points to its metadata areas. The header of an area points to the committed text, and holds
its checksum, so it changes with every commit, whoever makes it.
"""

import mmap
import os
import re
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from csi_driver.host import files
from csi_driver.lvm.model import Disk

_BLOCK = 4096
_SECTOR = 512
_LABEL = struct.Struct("<8s12xI8s")
_AREA = struct.Struct("<QQ")
_HEADER = struct.Struct("<4x16s12xQQQII")
_MAGIC = b" LVM2 x[5A%r0N*>"
_IGNORED = 1
_CRC_START = 0xF597A6CF
_HISTORY_BYTES = 8 << 20
_GROUP = re.compile(rb'([\w+.-]+) \{\nid = "([\w-]+)"')
_DISK_PATH = re.compile(rb'\nid = "([\w-]+)"\ndevice = "(/[^"\n]+)"')


class Unreadable(Exception):
    """The disks do not show one whole commit. LVM itself has to be asked."""


class Commit(NamedTuple):
    """What one metadata area says is current."""

    path: str
    area_start: int
    area_bytes: int
    offset: int
    length: int
    checksum: int

    @property
    def free_bytes(self) -> int:
        """As LVM counts it: the next text must fit beside this one."""
        return max(0, (self.area_bytes - _SECTOR) // 2 - _SECTOR - self.length) // _SECTOR * _SECTOR


class Labels:
    """For one thread at a time. No disk is kept open, which would stop its removal."""

    def __init__(self, on_new_device: Callable[[], None]) -> None:
        """`on_new_device` is called when a disk has a device number that it did not have before."""
        self._on_new_device = on_new_device
        self._numbers: dict[str, int] = {}
        # Direct I/O needs an aligned buffer, which a mapping is.
        self._start = mmap.mmap(-1, 2 * _BLOCK)

    def commits(self, disks: Iterable[Disk]) -> list[Commit]:
        """Each disk is read, even one without metadata, so that its loss shows."""
        try:
            commits = [commit for disk in disks for commit in self.commits_on(disk)]
        except (OSError, struct.error) as error:
            raise Unreadable from error
        if len({(commit.length, commit.checksum) for commit in commits}) != 1:
            raise Unreadable
        return commits

    def commits_on(self, disk: Disk) -> list[Commit]:
        with files.opened(disk.path, os.O_RDONLY | os.O_DIRECT) as descriptor:
            number = os.fstat(descriptor).st_rdev
            if self._numbers.get(disk.uuid) != number:
                self._numbers[disk.uuid] = number
                self._on_new_device()
            if os.preadv(descriptor, [self._start], 0) != len(self._start):
                raise Unreadable
            commits = []
            for area in _areas(self._start[: 4 * _SECTOR], disk.uuid):
                header = self._start[area : area + _SECTOR] or _read(descriptor, area, _SECTOR)
                magic, size, offset, length, checksum, flags = _HEADER.unpack_from(header)
                if magic != _MAGIC:
                    raise Unreadable
                if not flags & _IGNORED:
                    commits.append(Commit(disk.path, area, size, offset, length, checksum))
            return commits


def _areas(start: bytes, uuid: str) -> list[int]:
    """Where the metadata areas begin, if this is that disk."""
    at = start.find(b"LABELONE")
    _, contents, kind = _LABEL.unpack_from(start, max(at, 0))
    at += contents
    if kind != b"LVM2 001" or start[at : at + 32] != uuid.replace("-", "").encode():
        raise Unreadable
    # After the UUID and the size come two lists that end in zero: the data areas, and the metadata areas.
    offsets = (_AREA.unpack_from(start, each)[0] for each in range(at + 40, len(start), _AREA.size))
    list(takewhile(bool, offsets))
    return list(takewhile(bool, offsets))


@contextmanager
def opened(disk: Disk, flags: int = os.O_RDONLY) -> Iterator[int]:
    """For direct I/O. It raises `Unreadable` if the path has come to lead to another disk."""
    with files.opened(disk.path, flags | os.O_DIRECT) as descriptor:
        if _label_in(descriptor) != disk.uuid.replace("-", ""):
            raise Unreadable
        yield descriptor


def label_on(node: Path) -> str:
    """The UUID in the device's label, without dashes. Empty if it has none."""
    with files.opened(node, os.O_RDONLY | os.O_DIRECT) as descriptor:
        return _label_in(descriptor)


def _label_in(descriptor: int) -> str:
    start = _read(descriptor, 0, 4 * _SECTOR)
    if (at := start.find(b"LABELONE")) % _SECTOR:
        return ""
    at += _LABEL.unpack_from(start, at)[1]
    return start[at : at + 32].decode(errors="replace")


def text_of(commit: Commit) -> bytes:
    text = _from_ring(commit)
    if zlib.crc32(text, _CRC_START ^ 0xFFFFFFFF) ^ 0xFFFFFFFF != commit.checksum:
        raise Unreadable
    return text


def start_of(commit: Commit) -> bytes:
    """As far as the number of the commit, if its text is still there."""
    return _from_ring(commit._replace(length=min(commit.length, _SECTOR)))


def group_on(uuid: str, path: str) -> tuple[str, str] | None:
    """The name and the UUID of the group in this disk's own metadata, if it has any that can be read."""
    with suppress(Unreadable, OSError, struct.error):
        for commit in Labels(lambda: None).commits_on(Disk(uuid, path, frozenset(), True, False, ())):
            if start := _GROUP.match(start_of(commit)):
                return start[1].decode(), start[2].decode()
    return None


def _from_ring(commit: Commit) -> bytes:
    """An area is a ring, so the text may go on at its start."""
    first = min(commit.length, commit.area_bytes - commit.offset)
    try:
        with files.opened(commit.path, os.O_RDONLY | os.O_DIRECT) as descriptor:
            text = _read(descriptor, commit.area_start + commit.offset, first)
            if first < commit.length:
                text += _read(descriptor, commit.area_start + _SECTOR, commit.length - first)
    except (OSError, ValueError, OverflowError) as error:
        raise Unreadable from error
    return text


def texts_between(earlier: Commit, later: Commit) -> bytes:
    """What the ring has after the first, up to the end of the second."""
    ring = later.area_bytes - _SECTOR
    start = -(-(earlier.offset + earlier.length) // _SECTOR) * _SECTOR
    offset = _SECTOR + (start - _SECTOR) % ring
    return _from_ring(later._replace(offset=offset, length=(later.offset + later.length - start) % ring))


def last_paths(commit: Commit) -> dict[str, str]:
    """By UUID, the newest path that the area's earlier texts give for each disk. LVM itself forgets a
    missing disk's path at the next commit."""
    end = min(commit.area_bytes, max(commit.offset + commit.length, _HISTORY_BYTES))
    start = max(0, end - _HISTORY_BYTES)
    with files.opened(commit.path, os.O_RDONLY | os.O_DIRECT) as descriptor:
        history = _read(descriptor, commit.area_start + start, end - start)
    # In the ring, what lies after the current text is older than what lies before it.
    cut = commit.offset + commit.length - start
    found = _DISK_PATH.findall(history[cut:] + history[:cut])
    return {uuid.decode(): os.fsdecode(path) for uuid, path in found}


def _read(descriptor: int, offset: int, length: int) -> bytes:
    skip = offset % _BLOCK
    with mmap.mmap(-1, -(-(skip + length) // _BLOCK) * _BLOCK) as buffer:
        os.preadv(descriptor, [buffer], offset - skip)
        return buffer[skip : skip + length]
