"""Finding out whether a disk takes writes, by writing one sector back as it is.

That is the last sector before LVM's metadata area, which LVM does not use. Where sectors are so large that it
also holds the label, LVM's own locks are held meanwhile.
"""

import errno
import mmap
import os
from contextlib import ExitStack
from enum import Enum, auto
from pathlib import Path

from csi_driver.host import blocks
from csi_driver.lvm import lock_files

_START_BYTES = 4096
_LABEL_BYTES = 2048
# Each is between two reads, so that a disk which was away for a moment is not taken for one that refuses.
_TRIES = 2


class Answer(Enum):
    TAKES = auto()
    REFUSES = auto()
    UNREADABLE = auto()
    # It has another label, or none. Nothing was written.
    OTHER_DISK = auto()


def probe(node: Path, uuid: str, group: str) -> Answer:
    """It takes as long as the disk does."""
    try:
        with ExitStack() as stack:
            sector = blocks.sector_bytes(node)
            if sector > _LABEL_BYTES:
                stack.enter_context(lock_files.shared("P_global"))
                stack.enter_context(lock_files.shared(f"V_{group}"))
            reader = os.open(node, os.O_RDONLY | os.O_DIRECT | os.O_CLOEXEC)
            stack.callback(os.close, reader)
            # Direct I/O needs an aligned buffer, which a mapping is.
            start = mmap.mmap(-1, max(_START_BYTES, sector))
            for attempt in range(_TRIES + 1):
                if os.preadv(reader, [start], 0) != len(start):
                    return Answer.UNREADABLE
                if uuid.replace("-", "").encode() not in start[:_LABEL_BYTES]:
                    return Answer.OTHER_DISK
                if attempt < _TRIES and _writes(reader, memoryview(start)[-sector:], len(start) - sector):
                    return Answer.TAKES
            return Answer.REFUSES
    except OSError:
        return Answer.UNREADABLE


def _writes(reader: int, sector: memoryview, offset: int) -> bool:
    """To the very device that was read, and through its cache."""
    try:
        writer = os.open(f"/proc/self/fd/{reader}", os.O_WRONLY | os.O_DIRECT | os.O_DSYNC | os.O_CLOEXEC)
    except OSError as error:
        if error.errno == errno.EROFS:
            return False
        raise
    try:
        return os.pwrite(writer, sector, offset) == len(sector)
    except OSError:
        return False
    finally:
        os.close(writer)
