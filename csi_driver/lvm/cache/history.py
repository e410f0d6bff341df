"""Which extents have been allocated since an earlier commit, by anyone and however briefly.

A metadata area is a ring, and keeps earlier texts until it has come round.
"""

import re
from collections.abc import Iterator

from csi_driver.capacity import Run
from csi_driver.lvm.cache import ondisk
from csi_driver.lvm.cache.ondisk import Commit, Unreadable
from csi_driver.lvm.cache.text import Text

_DISK = re.compile(rb'^(pv\d+) \{\nid = "([\w-]+)"', re.MULTILINE)
_DISK_EXTENTS = re.compile(rb"\npe_count = (\d+)")
_EXTENT_SIZE = re.compile(rb"\nextent_size = (\d+)")
_AREA = re.compile(rb'"(pv\d+)", (\d+)')
_EXTENTS = re.compile(rb"\nextent_count = (\d+)")
_STRIPES = re.compile(rb"\nstripe_count = (\d+)")
_SECTOR = 512
_ALL_EXTENTS = 1 << 32


def allocated_since(earlier: Commit, now: Commit) -> list[Run]:
    """Both are of one area. It raises `Unreadable` unless every commit between them is still there, and
    extents have kept their size."""
    if earlier == now:
        return []
    between = ondisk.texts_between(earlier, now)
    # Last, since it shows that the ring had not come round by then.
    last = _split(ondisk.text_of(earlier))
    runs: list[Run] = []
    for text in map(_split, _texts_in(between)):
        if (text.uuid, text.sequence) != (last.uuid, last.sequence + 1):
            raise Unreadable
        if _EXTENT_SIZE.findall(text.head) != _EXTENT_SIZE.findall(last.head):
            raise Unreadable
        disks, before = _DISK.findall(text.head), _DISK.findall(last.head)
        # A disk that has left can be written to unseen, and return.
        left = {uuid for _, uuid in before} - {uuid for _, uuid in disks}
        runs += (Run(uuid.decode(), 0, _ALL_EXTENTS) for uuid in left)
        if text.head != last.head:  # So can what a disk has given up by shrinking.
            ends = zip(disks, map(int, _DISK_EXTENTS.findall(text.head)), strict=True)
            runs += (Run(uuid.decode(), end, _ALL_EXTENTS) for (_, uuid), end in ends)
        changed = text.sections - last.sections if disks == before else text.sections
        runs += (run for section in changed for run in _runs_in(section, dict(disks)))
        last = text
    if last != _split(ondisk.text_of(now)):
        raise Unreadable
    return runs


def _split(text: bytes) -> Text:
    if (found := Text.split(text)) is None:
        raise Unreadable
    return found


def _texts_in(ring: bytes) -> Iterator[bytes]:
    """Each begins a sector, and ends with a zero."""
    start = 0
    while (end := ring.find(b"\0", start)) >= 0:
        if end > start:
            yield ring[start:end]
        start = end // _SECTOR * _SECTOR + _SECTOR


def _runs_in(section: bytes, disks: dict[bytes, bytes]) -> Iterator[Run]:
    for segment in section.split(b"\nstart_extent = ")[1:]:
        extents, stripes = _EXTENTS.search(segment), _STRIPES.search(segment)
        if extents is None:
            raise Unreadable
        for disk, start in _AREA.findall(segment):
            yield Run(disks[disk].decode(), int(start), int(extents[1]) // int(stripes[1] if stripes else 1))
