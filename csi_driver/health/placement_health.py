"""Whether a volume lies on the disks of its class."""

import shlex
from collections.abc import Iterator

from csi_driver.config import StorageClass
from csi_driver.health.conditions import Condition
from csi_driver.lvm.model import LogicalVolume, VolumeGroup
from csi_driver.metadata import orders


def of_class_disks(vg: VolumeGroup, lv: LogicalVolume, settings: StorageClass | None) -> Iterator[Condition]:
    """The host's dmeventd, or an administrator, can put a leg on any disk of the group."""
    tag = settings.disk_tag if settings else None
    if tag is None:
        return
    untagged = {
        uuid for part in vg.holder_of(lv).parts for uuid in part.disks if tag not in vg.disks[uuid].tags
    }
    # A replacement gets the old disk's tags only once the legs are on it.
    replacements = {order.onto for order in orders.leaving(vg.tags).values() if tag in order.disk_tags}
    if outside := untagged - replacements - set(vg.missing_disks):
        message = f"misplaced: part of it is on {vg.describe(outside)}, without its class's tag {tag}"
        yield Condition("warning", message, _way_out(vg, lv, tag, min(outside)), "OutsideClassDisks")


def _way_out(vg: VolumeGroup, lv: LogicalVolume, tag: str, disk: str) -> str:
    path, part = vg.disks[disk].path, next(each for each in vg.holder_of(lv).parts if disk in each.disks)
    allow = f"If the class may use that disk, run `{shlex.join(('pvchange', '--addtag', tag, path))}`."
    if not part.is_raid:
        return f"{allow} If not, copy the data to a new volume."
    move = ("lvconvert", "--yes", "--replace", path, f"{vg.name}/{part.name}", f"@{tag}")
    return f"{allow} If not, run `{shlex.join(move)}` once a disk with the tag has room."
