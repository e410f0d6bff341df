"""Zeroing, discarding and copying the contents of block devices, a chunk at a time.

Each is a generator of the offset reached, so that the caller can pace it, watch it or stop it.
"""

import errno
import fcntl
import mmap
import os
import struct
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

COPY_CHUNK_BYTES = 4 << 20
ZERO_CHUNK_BYTES = 16 << 20
DISCARD_CHUNK_BYTES = 1 << 30

_HEAD_BYTES = 68 << 10
_BLKDISCARD = 0x1277
_BLKZEROOUT = 0x127F
_HOLE = bytes(256 << 10)


@contextmanager
def _opened(device: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(device, flags | os.O_DIRECT)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def head(device: Path) -> bytes:
    """The first bytes, which hold the superblock of each filesystem."""
    with _opened(device, os.O_RDONLY) as descriptor, mmap.mmap(-1, _HEAD_BYTES) as buffer:
        os.preadv(descriptor, [buffer], 0)
        return buffer[:]


def sector_bytes(device: Path) -> int:
    """Its logical sector size."""
    number = device.stat().st_rdev
    entry = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve()
    disk = entry.parent if (entry / "partition").exists() else entry
    return int((disk / "queue/logical_block_size").read_text())


def flush(device: Path) -> None:
    with _opened(device, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)


def erase(device: Path, start: int, discard: bool) -> Generator[int, None, None]:
    """Zero or discard from `start` to the end. What cannot be discarded is zeroed."""
    # O_EXCL fails on a device that is mounted, in any namespace.
    with _opened(device, os.O_WRONLY | os.O_EXCL) as descriptor:
        size = os.lseek(descriptor, 0, os.SEEK_END)
        while start < size:
            length = min(size - start, DISCARD_CHUNK_BYTES if discard else ZERO_CHUNK_BYTES)
            try:
                fcntl.ioctl(
                    descriptor, _BLKDISCARD if discard else _BLKZEROOUT, struct.pack("QQ", start, length)
                )
            except OSError as error:
                if not discard or error.errno != errno.EOPNOTSUPP:
                    raise
                discard = False
                continue
            start += length
            yield start
        os.fsync(descriptor)


def copy(source: Path, target: Path, sparse: bool) -> Generator[int, None, None]:
    """Copy all of `source`. With `sparse`, zeros are left out, for a target that reads as zeros."""
    with _opened(source, os.O_RDONLY) as reader, _opened(target, os.O_WRONLY | os.O_EXCL) as writer:
        size = os.lseek(reader, 0, os.SEEK_END)
        # Direct I/O needs an aligned buffer, which a mapping is.
        buffer = memoryview(mmap.mmap(-1, COPY_CHUNK_BYTES))
        for offset in range(0, size, COPY_CHUNK_BYTES):
            chunk = buffer[: size - offset]
            _whole(os.preadv(reader, [chunk], offset), chunk)
            stride = len(_HOLE) if sparse else len(chunk)
            for at in range(0, len(chunk), stride):
                piece = chunk[at : at + stride]
                if not (sparse and _HOLE.startswith(piece)):
                    _whole(os.pwrite(writer, piece, offset + at), piece)
            yield offset + len(chunk)
        os.fsync(writer)


def _whole(count: int, buffer: memoryview) -> None:
    if count != len(buffer):
        raise OSError(errno.EIO, f"only {count} of {len(buffer)} bytes were transferred")
