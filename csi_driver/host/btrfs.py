"""Giving a copy of a btrfs filesystem its own UUID, without which the kernel takes it for its source.

This is the change that `btrfstune -m` makes: the superblocks get a new UUID and keep the old one as that of
the metadata. But btrfstune also commits a transaction, which orphans the fsync log. A copy of a mounted
btrfs has one, and then no longer mounts. Nor can the log be replayed first, while the source is mounted.
"""

import os
import uuid
from pathlib import Path

import google_crc32c

from csi_driver.errors import WrongState

# The one that the kernel reads comes last.
_SUPERBLOCKS = (256 << 30, 64 << 20, 64 << 10)
_SUPERBLOCK_BYTES = 4096
_CHECKSUM = slice(0, 4)
_CHECKSUMMED = slice(0x20, None)
_UUID = slice(0x20, 0x30)
_MAGIC = slice(0x40, 0x48)
_INCOMPAT_FLAGS = slice(0xBC, 0xC4)
_METADATA_UUID = slice(0x23B, 0x24B)
_HAS_METADATA_UUID = 1 << 10


def renew_uuid(device: Path) -> None:
    new = uuid.uuid4().bytes
    # O_EXCL fails if it is mounted.
    with os.fdopen(os.open(device, os.O_RDWR | os.O_EXCL | os.O_DSYNC), "r+b", buffering=0) as file:
        blocks = {at: bytearray(os.pread(file.fileno(), _SUPERBLOCK_BYTES, at)) for at in _SUPERBLOCKS}
        primary = blocks[_SUPERBLOCKS[-1]]
        if not _is_sound(primary):
            raise WrongState("the btrfs superblock is damaged, or its checksum is not crc32c")
        own = bytes(primary[_METADATA_UUID if _flags(primary) & _HAS_METADATA_UUID else _UUID])
        for at, block in blocks.items():
            # A place beyond the end of the filesystem holds no superblock of its own.
            if _is_sound(block) and own in (block[_UUID], block[_METADATA_UUID]):
                block[_UUID], block[_METADATA_UUID] = new, own
                block[_INCOMPAT_FLAGS] = (_flags(block) | _HAS_METADATA_UUID).to_bytes(8, "little")
                block[_CHECKSUM] = _checksum(block)
                os.pwrite(file.fileno(), block, at)


def _flags(block: bytearray) -> int:
    return int.from_bytes(block[_INCOMPAT_FLAGS], "little")


def _is_sound(block: bytearray) -> bool:
    return block[_MAGIC] == b"_BHRfS_M" and block[_CHECKSUM] == _checksum(block)


def _checksum(block: bytearray) -> bytes:
    return int(google_crc32c.value(bytes(block[_CHECKSUMMED]))).to_bytes(4, "little")
