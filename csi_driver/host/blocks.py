"""Zeroing, discarding and copying the contents of block devices, a chunk at a time.

Each is a generator of the bytes that it has just done, so that the caller can pace it, watch it or stop it.
"""

import errno
import fcntl
import mmap
import os
import struct
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from csi_driver.host import files

COPY_CHUNK_BYTES = 4 << 20
ZERO_CHUNK_BYTES = 16 << 20
DISCARD_CHUNK_BYTES = 1 << 30

# Each disk of a group may be read at once, so this is small.
_LOOK_BYTES = 1 << 20
_HEAD_BYTES = 68 << 10
_BLKDISCARD = 0x1277
_BLKZEROOUT = 0x127F
_HOLE = bytes(256 << 10)
# The deepest signatures that blkid knows are LUKS2's second header, at 4 MiB, and a Promise array's, at
# 1.5 MiB from the end.
_SIGNED_FRONT_BYTES, _SIGNED_BACK_BYTES = (4 << 20) + len(_HOLE), 2 << 20

Progress = Generator[range, None, None]


def _opened(device: Path, flags: int) -> AbstractContextManager[int]:
    return files.opened(device, flags | os.O_DIRECT)


def head(device: Path, start: int = 0) -> bytes:
    """The first bytes, which hold the superblock of each filesystem."""
    with _opened(device, os.O_RDONLY) as descriptor, mmap.mmap(-1, _HEAD_BYTES) as buffer:
        os.preadv(descriptor, [buffer], start)
        return buffer[:]


def has_blank_ends(device: Path, span: range) -> bool:
    """Whether these bytes hold only zeros wherever a signature could be. False if they cannot be read."""
    front, back = span[:_SIGNED_FRONT_BYTES], span[_SIGNED_FRONT_BYTES:][-_SIGNED_BACK_BYTES:]
    with _opened(device, os.O_RDONLY) as descriptor:
        buffer = memoryview(mmap.mmap(-1, len(_HOLE)))
        starts = [*front[:: len(buffer)], *back[:: len(buffer)]]
        return all(_is_zero(descriptor, start, buffer[: span.stop - start]) for start in starts)


def are_zeros(descriptor: int, spans: Iterable[range]) -> Iterator[bool]:
    """For each span, whether it holds only zeros. False if it cannot be read."""
    buffer = memoryview(mmap.mmap(-1, _LOOK_BYTES))
    for span in spans:
        yield all(_is_zero(descriptor, start, buffer[: span.stop - start]) for start in span[::_LOOK_BYTES])


def zero(descriptor: int, span: range) -> None:
    """The kernel leaves that to the disk if it can, and otherwise writes the zeros."""
    fcntl.ioctl(descriptor, _BLKZEROOUT, struct.pack("QQ", span.start, len(span)))


def zeroes_itself(device: Path) -> bool:
    """Whether it has a command that zeroes a range."""
    return _queue_limit(device, "write_zeroes_max_bytes") > 0


def sector_bytes(device: Path) -> int:
    """Its logical sector size."""
    return _queue_limit(device, "logical_block_size")


def _queue_limit(device: Path, name: str) -> int:
    entry = files.sysfs_entry(device.stat().st_rdev).resolve()
    disk = entry.parent if (entry / "partition").exists() else entry
    return int((disk / "queue" / name).read_text())


def flush(device: Path) -> None:
    with _opened(device, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)


def erase(device: Path, start: int, discard: bool) -> Progress:
    """Zero or discard from `start` to the end. What cannot be discarded is zeroed."""
    # O_EXCL fails on a device that is mounted, in any namespace.
    with _opened(device, os.O_WRONLY | os.O_EXCL) as descriptor:
        size = os.lseek(descriptor, 0, os.SEEK_END)
        while start < size:
            length = min(size - start, DISCARD_CHUNK_BYTES if discard else ZERO_CHUNK_BYTES)
            request = _BLKDISCARD if discard else _BLKZEROOUT
            try:
                fcntl.ioctl(descriptor, request, struct.pack("QQ", start, length))
            except OSError as error:
                if not discard or error.errno != errno.EOPNOTSUPP:
                    raise
                discard = False
                continue
            yield range(start, start + length)
            start += length
        os.fsync(descriptor)


def copy(source: Path, target: Path, parts: Iterable[range], sparse: bool) -> Progress:
    """Copy these bytes. With `sparse`, zeros are left out, for a target that reads as zeros."""
    with _opened(source, os.O_RDONLY) as reader, _opened(target, os.O_WRONLY | os.O_EXCL) as writer:
        # Direct I/O needs an aligned buffer. A shared mapping is one, and a fork cannot spoil a read into it.
        buffer = memoryview(mmap.mmap(-1, COPY_CHUNK_BYTES))
        for span in _chunks(parts):
            chunk = buffer[: len(span)]
            _whole(os.preadv(reader, [chunk], span.start), chunk)
            stride = len(_HOLE) if sparse else len(chunk)
            for at in range(0, len(chunk), stride):
                piece = chunk[at : at + stride]
                if not (sparse and _HOLE.startswith(piece)):
                    _whole(os.pwrite(writer, piece, span.start + at), piece)
            yield span
        os.fsync(writer)


def ensure_zeros(device: Path, parts: Iterable[range], copies: Sequence[Path]) -> Progress:
    """Zero these bytes, but for those that read as zeros from each of the `copies`: the device itself, or its
    mirrored legs. Given no copies, it zeroes them all."""
    with ExitStack() as stack:
        writer = stack.enter_context(_opened(device, os.O_WRONLY | os.O_EXCL))
        readers = [stack.enter_context(_opened(each, os.O_RDONLY)) for each in copies]
        buffer = memoryview(mmap.mmap(-1, COPY_CHUNK_BYTES))
        for span in _chunks(parts):
            if not readers or not all(_is_zero(each, span.start, buffer[: len(span)]) for each in readers):
                zero(writer, span)
            yield span
        os.fsync(writer)


def _chunks(parts: Iterable[range]) -> Iterator[range]:
    for part in parts:
        for start in part[::COPY_CHUNK_BYTES]:
            yield range(start, min(start + COPY_CHUNK_BYTES, part.stop))


def _is_zero(descriptor: int, offset: int, buffer: memoryview) -> bool:
    try:
        _whole(os.preadv(descriptor, [buffer], offset), buffer)
    except OSError:  # A write mends a bad sector.
        return False
    return all(_HOLE.startswith(buffer[at : at + len(_HOLE)]) for at in range(0, len(buffer), len(_HOLE)))


def read_through(device: Path, span: range) -> None:
    """Raise if any of these bytes cannot be read."""
    with _opened(device, os.O_RDONLY) as descriptor:
        buffer = memoryview(mmap.mmap(-1, COPY_CHUNK_BYTES))
        for part in _chunks([span]):
            chunk = buffer[: len(part)]
            _whole(os.preadv(descriptor, [chunk], part.start), chunk)


def _whole(count: int, buffer: memoryview) -> None:
    if count != len(buffer):
        raise OSError(errno.EIO, f"only {count} of {len(buffer)} bytes were transferred")
