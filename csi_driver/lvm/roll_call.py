"""A sector through which one node asks whether another still serves a disk. Nothing here writes.

It is the last of the eight that come before the metadata area. LVM keeps its label in the first four.
"""

import mmap
import os

from csi_driver.lvm.cache import ondisk
from csi_driver.lvm.model import Disk

BLOCK_BYTES, SECTOR_BYTES = 4096, 512
# How often a driver looks, and how long an import waits for it.
LOOK_SECONDS, WAIT_SECONDS = 4.0, 20.0
QUESTION, ANSWER = b"headroom asks\n", b"headroom serves\n"


def read(disk: Disk) -> bytes:
    """Without the zeros at its end."""
    with ondisk.opened(disk) as descriptor, mmap.mmap(-1, BLOCK_BYTES) as block:
        os.preadv(descriptor, [block], 0)
        return block[-SECTOR_BYTES:].rstrip(b"\0")


def asker_in(sector: bytes) -> str:
    return sector.removeprefix(QUESTION).decode(errors="replace") if sector.startswith(QUESTION) else ""
