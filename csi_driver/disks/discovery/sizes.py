"""How large a new disk's metadata area is made. LVM cannot enlarge one later."""

from collections.abc import Iterable

from csi_driver.capacity.figures import round_up
from csi_driver.capacity.layouts import layout_of
from csi_driver.config import StorageClass
from csi_driver.lvm.model import Disk, VolumeGroup
from csi_driver.metadata.volume_tags import MAX_RECORD_BYTES

MIB = 1 << 20
# What comes before the area on a disk.
LABEL_BYTES = 4096
MAX_HEAD_BYTES = 128 * MIB
# Where it costs under a thousandth of the disk, there is room to raise maxVolumes later.
_AMPLE_HEAD_BYTES = 16 * MIB
# Extents begin at a multiple of this, which suits every sector size.
_BLOCK_BYTES = 4096
# LVM's smallest area, after a page of 64 KiB.
_LEAST_HEAD_BYTES = 128 << 10

# Upper bounds on LVM's metadata text, in bytes: of a logical volume, and of four segments of one leg.
_LV_TEXT = 600
_LEG_TEXT = 1040
# Of the group and its disks, and of a class's pool, leg assignment and temporary snapshots.
_GROUP_TEXT = 64 << 10
_CLASS_TEXT = 32 << 10


def head_bytes(classes: Iterable[StorageClass], disk_bytes: int, present_area_bytes: int = 0) -> int:
    """The label and the area together. The smallest area limits the group, so a new one is never smaller
    than `present_area_bytes`. An area holds the text twice, as it is and as it is to be."""
    needed = LABEL_BYTES + 2 * (_GROUP_TEXT + sum(map(_text_bytes, classes)))
    ample = min(_AMPLE_HEAD_BYTES, disk_bytes // 1024 // MIB * MIB)
    return round_up(max(min(needed, MAX_HEAD_BYTES), ample, LABEL_BYTES + present_area_bytes), MIB)


def replacement_head_bytes(
    vg: VolumeGroup, old: Disk | None, disk_bytes: int, present_area_bytes: int
) -> int:
    """No more than the group has. It is less where only that gives the disk as many extents as the old one,
    whose own head may be no whole number of MiB, or smaller than those of the other disks."""
    present = LABEL_BYTES + present_area_bytes
    usual = round_up(present, MIB)
    if old is None:
        return usual
    own = old.first_extent_at // _BLOCK_BYTES * _BLOCK_BYTES
    holds_the_text = own >= _LEAST_HEAD_BYTES and vg.metadata_free_bytes - (present - own) // 2 >= _GROUP_TEXT
    enough = (disk_bytes - own) // vg.extent_bytes >= old.extents > (disk_bytes - usual) // vg.extent_bytes
    return own if enough and holds_the_text else usual


def _text_bytes(settings: StorageClass) -> int:
    """With the longest tags, and with the room for two more volumes that the figures keep in reserve."""
    layout = layout_of(settings.layout)
    parts = layout.metadata_extents * layout.legs
    each = (1 + parts) * MAX_RECORD_BYTES + (1 + 2 * parts) * _LV_TEXT + layout.legs * _LEG_TEXT
    return _CLASS_TEXT + (settings.max_volumes + 2) * each
