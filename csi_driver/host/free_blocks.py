"""Which parts of a device its filesystem does not use, as the filesystem's own tools tell.

The device must not be mounted. There is an answer only where it is sure: the filesystem has recorded no
error, its journal holds nothing that could allocate a block, and the tools' figures agree.
"""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import takewhile
from pathlib import Path
from typing import TypeVar

from csi_driver.errors import HeadroomError
from csi_driver.host.programs import parse_output

log = logging.getLogger(__name__)

MIN_GRAIN_BYTES = 256 << 10
MAX_GRAINS = 1 << 20

_Lines = Iterator[str]
_T = TypeVar("_T")

_EXT4_FREE_COUNT = re.compile(r"  (\d+) free blocks,")
_EXT4_FREE = "  Free blocks: "
_XFS_FIELDS = ("blocksize", "agblocks", "agcount", "dblocks", "inprogress", "logstart")
_XFS_EXTENT = re.compile(r" *(\d+) +(\d+) +(\d+)")
_XFS_SUMMARY = re.compile(r" *(agno +agbno +len|from +to .*|(\d+ +){4}[\d. ]+|(total|average) free .*)")
_XFS_LOG_STATE = re.compile(r" +log tail: \d+ head: \d+ state: <(CLEAN|DIRTY)>")
# A freeze writes everything to its place, and then logs only the superblock, twice.
_XFS_EMPTY_LOG = re.compile(
    r"|=+|xfs_logprint:| +(data|log) device: .*|LOG REC AT LSN .*|TRANS: .*|BUF: cnt:.*"
    r"|\tBUF: +#regs:\d+ +start blkno:0x0 .*|\tSUPER Block Buffer:.*"
)


class _Unsure(HeadroomError):
    pass


class FreeMap:
    """In grains, whose size depends only on the filesystem's. A grain is free if all of it is."""

    def __init__(self, filesystem_bytes: int) -> None:
        self._grain = MIN_GRAIN_BYTES << (filesystem_bytes // (MIN_GRAIN_BYTES * MAX_GRAINS)).bit_length()
        self._size = filesystem_bytes
        self._free = bytearray(filesystem_bytes // self._grain)
        self._start = self._end = 0

    def add(self, start: int, end: int) -> None:
        """Mark these bytes as free. They are joined to those of the last call, if the two touch."""
        if not 0 < start < end <= self._size:
            raise _Unsure("a free extent lies outside the filesystem")
        if start != self._end:
            self._start = start
        first = max(-(-self._start // self._grain), start // self._grain)
        self._end, last = end, end // self._grain
        self._free[first:last] = b"\1" * (last - first)

    def free(self, start: int) -> Iterator[range]:
        """The free bytes from `start` on."""
        last = start // self._grain
        while (first := self._free.find(1, last)) >= 0:
            last = self._free.find(0, first)
            last = len(self._free) if last < 0 else last
            yield range(max(start, first * self._grain), last * self._grain)

    def rest(self, start: int, end: int) -> Iterator[range]:
        """All other bytes between these two. What lies behind the filesystem is not free."""
        for gap in self.free(start):
            yield range(start, gap.start)
            start = gap.stop
        yield range(start, end)


def read(device: Path, filesystem: str) -> FreeMap | None:
    """None in any doubt, and for contents of any other kind."""
    reader = _READERS.get(filesystem)
    try:
        return reader(device) if reader else None
    except (HeadroomError, KeyError, ValueError) as error:
        log.info("cannot tell which blocks the %s on %s uses: %r", filesystem, device, error)
        return None


def _of_ext4(device: Path) -> FreeMap:
    return parse_output(_parse_ext4, "dumpe2fs", str(device))


def _parse_ext4(lines: _Lines) -> FreeMap:
    fields = {
        key: value.strip() for key, _, value in (line.partition(":") for line in takewhile(bool, lines))
    }
    if fields["Filesystem state"] != "clean" or "FS Error count" in fields or "Journal errno" in fields:
        raise _Unsure("it has errors, or was not unmounted")
    if "needs_recovery" in fields["Filesystem features"] or fields.get("Journal start", "0") != "0":
        raise _Unsure("its journal has not been replayed")
    if "bigalloc" in fields["Filesystem features"]:
        raise _Unsure("it allocates in clusters")
    block, expected = int(fields["Block size"]), None
    free = FreeMap(int(fields["Block count"]) * block)
    for line in lines:
        if "EXPECTED" in line:
            raise _Unsure("a checksum is wrong")
        if count := _EXT4_FREE_COUNT.match(line):
            expected = int(count[1])
        elif line.startswith(_EXT4_FREE):
            ends = (each.split("-") for each in line.removeprefix(_EXT4_FREE).replace(",", " ").split())
            extents = [(int(each[0]), int(each[-1]) + 1) for each in ends]
            if sum(end - start for start, end in extents) != expected:
                raise _Unsure("a group's bitmap and its count of free blocks differ")
            for start, end in extents:
                free.add(start * block, end * block)
            expected = None
    return free


def _of_xfs(device: Path) -> FreeMap:
    parse_output(_require_empty_log, "xfs_logprint", "-t", str(device))
    fields = dict(_ask_xfs(_numbers, device, "sb 0", f"print {' '.join(_XFS_FIELDS)}"))
    if fields["inprogress"] or not fields["logstart"]:
        raise _Unsure("it is half made, or its log is on another device")
    headers = (each for n in range(fields["agcount"]) for each in (f"agf {n}", "print freeblks flcount"))
    expected = sum(count for _, count in _ask_xfs(_numbers, device, *headers))
    return _ask_xfs(lambda lines: _parse_xfs(lines, fields, expected), device, "freesp -d -s")


def _ask_xfs(parse: Callable[[_Lines], _T], device: Path, *commands: str) -> _T:
    return parse_output(parse, "xfs_db", "-r", *(f"-c{each}" for each in commands), str(device))


def _numbers(lines: _Lines) -> list[tuple[str, int]]:
    return [(key, int(value)) for key, _, value in (line.partition(" = ") for line in lines)]


def _parse_xfs(lines: _Lines, fields: Mapping[str, int], expected_blocks: int) -> FreeMap:
    block, total = fields["blocksize"], 0
    free = FreeMap(fields["dblocks"] * block)
    for line in lines:
        if extent := _XFS_EXTENT.fullmatch(line):
            group, first, count = map(int, extent.groups())
            if first + count > fields["agblocks"]:
                raise _Unsure("a free extent lies outside its allocation group")
            start, total = group * fields["agblocks"] + first, total + count
            free.add(start * block, (start + count) * block)
        elif not _XFS_SUMMARY.fullmatch(line):  # It reports damage, and still exits with 0.
            raise _Unsure(line)
    if total != expected_blocks:
        raise _Unsure("its free extents and its counts of free blocks differ")
    return free


def _require_empty_log(lines: _Lines) -> None:
    has_state = False
    for line in lines:
        if _XFS_LOG_STATE.fullmatch(line):
            has_state = True
        elif not _XFS_EMPTY_LOG.fullmatch(line):
            raise _Unsure(f"its log has not been replayed: {line}")
    if not has_state:
        raise _Unsure("its log cannot be read")


_READERS: dict[str, Callable[[Path], FreeMap]] = {"ext4": _of_ext4, "xfs": _of_xfs}
