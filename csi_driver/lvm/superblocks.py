"""What the kernel has written at the start of each RAID leg. It tells the state of an inactive array."""

import struct
from pathlib import Path
from typing import NamedTuple

from csi_driver.capacity import Leg
from csi_driver.host import blocks
from csi_driver.lvm.model import Part, VolumeGroup

# From struct dm_raid_superblock, in Linux's dm-raid.c.
_FIELDS = struct.Struct("<4s12xQQqq")
_MAGIC = b"DmRd"
_COMPLETE = -1


class Superblock(NamedTuple):
    # The kernel starts an array from the leg that has the most.
    events: int
    # False while the leg is rebuilt.
    is_whole: bool
    # False during a first sync, and after a power cut amid writes.
    is_array_synced: bool
    # A bit for each leg that has dropped out while this one ran, and has not been taken back.
    dropped_bits: int

    def saw_drop_out(self, leg: int) -> bool:
        return bool(self.dropped_bits >> leg & 1)


def read(vg: VolumeGroup, leg: Leg) -> Superblock | None:
    """None if the leg is away, cannot be read, or has never been active."""
    if not leg or not vg.disks[leg[0].disk].is_here:
        return None
    try:
        head = blocks.head(Path(vg.disks[leg[0].disk].path), vg.bytes_of(leg[0]).start)
    except OSError:
        return None
    magic, events, dropped, rebuilt, synced = _FIELDS.unpack_from(head)
    return Superblock(events, rebuilt == _COMPLETE, synced == _COMPLETE, dropped) if magic == _MAGIC else None


def of_all(vg: VolumeGroup, part: Part) -> dict[int, Superblock]:
    """Those that can be read, by the leg's number."""
    return {number: found for number, leg in enumerate(part.legs) if (found := read(vg, leg))}
