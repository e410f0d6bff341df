"""The steps that mend a group after a disk was lost. Each can be repeated, and none removes a volume.

For a disk that is back, `restore_disks` and then `resync`. For one that is gone, in this order: let the
temporary snapshots on it go, add a disk, `rebuild` each volume and pool, and `remove_missing_disks`.
"""

import json

from csi_driver.errors import WrongState
from csi_driver.lvm import activation, redundancy
from csi_driver.lvm.model import LogicalVolume, VolumeGroup, escaped
from csi_driver.lvm.runner import change, lvm


def restore_disks(vg: VolumeGroup) -> None:
    """Take back the disks that are here again. Until then LVM treats them as missing."""
    if back := [disk.path for disk in vg.disks.values() if disk.missing and disk.is_here]:
        change(vg.scope, "vgextend", "--restoremissing", vg.name, *back)


def resync(vg: VolumeGroup, lv: LogicalVolume) -> None:
    """Start to bring the legs that missed writes up to date."""
    activation.open_device(vg, lv)


def rebuild(vg: VolumeGroup, lv: LogicalVolume, onto: str) -> None:
    """Start to rebuild the legs that touch a missing disk, on the disk with this UUID."""
    state = redundancy.examine(vg, lv)
    if not state.missing_disks:
        return
    activation.activate(vg, lv)
    for each in state.parts:
        if each.missing:
            target = escaped(vg.disks[onto].path)
            change(vg.scope, "lvconvert", "--yes", "--repair", f"{vg.name}/{each.part.name}", target)


def remove_missing_disks(vg: VolumeGroup) -> None:
    """Never with `--force`, which removes every volume that touches them, even a pool with legs to spare."""
    missing = set(vg.missing_disks)
    if left := sorted(name for name, lv in vg.volumes.items() if vg.disks_under(lv) & missing):
        raise WrongState(f"{vg.describe(missing)} cannot be given up, with parts of {', '.join(left)} on it")
    if missing:
        # The spare for pools' metadata holds nothing, and LVM makes another when it needs one.
        spare = "--select=lv_name=~_pmspare && lv_health_status=partial"
        listing = ("--all", "--reportformat=json", "--options=lv_full_name", spare, vg.name)
        for row in json.loads(lvm(vg.scope, "lvs", *listing))["report"][0]["lv"]:
            change(vg.scope, "lvremove", "--yes", row["lv_full_name"])
        change(vg.scope, "vgreduce", "--removemissing", vg.name)
