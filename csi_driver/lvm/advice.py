"""What an administrator can do about lost disks and legs. None of it removes a volume."""

import shlex
from collections.abc import Iterable

from csi_driver.capacity import Leg
from csi_driver.lvm.model import VolumeGroup

FOR_MISSING_DISK = "Bring the disk back, or run `headroom replace missing NEW`."
FOR_STALE_METADATA = "Until then, do not change the group with LVM's commands."
FOR_SHARED_DISKS = "If another node is to keep those disks, take them out of this one."
FOR_SYSTEM_ID = "Mount the host's /proc/1 at /host/init, as the chart does."
FOR_USED_DISK = (
    "To blank a disk and lose all that it holds, run `blkdiscard --force --zeroout DISK` on the node."
)
FOR_VACANT_LEG = "Run `headroom replace missing NEW`."
FOR_DEAD_POOL = "Stop all users of the thin pool's volumes. Staging one of them then starts the pool anew."
FOR_DEAD_ARRAY = "The kernel's log has the details. LVM cannot mend that: restore from a backup."
FOR_HALTED_ARRAY = (
    "Bring the disk back, or accept that the last writes may be damaged: "
    "`echo 1 >/sys/module/md_mod/parameters/start_dirty_degraded`"
)


def for_missing_disks(vg: VolumeGroup, disks: Iterable[str]) -> str:
    if back := sorted(vg.disks[uuid].path for uuid in disks if vg.disks[uuid].is_here):
        return f"The disk is back: run `headroom rejoin {shlex.quote(back[0])}`."
    return FOR_MISSING_DISK


def for_stale_disks(vg: VolumeGroup, disks: Iterable[str]) -> str:
    disk = shlex.quote(min(vg.disks[uuid].name for uuid in disks))
    return f"Bring the other disk back, or accept old data with `headroom rejoin {disk} --stale`."


def for_rival_disks(vg: VolumeGroup, disks: Iterable[str]) -> str:
    return (
        f"{vg.describe(disks)} has a stale leg that was written to on its own, and would spoil the "
        "newer one. Take that disk out of the node, and run `headroom replace missing NEW`"
    )


def for_refresh(vg: VolumeGroup, disks: Iterable[str]) -> str:
    disk = shlex.quote(min(vg.disks[uuid].name for uuid in disks))
    return f"If the disk is sound, run `headroom rejoin {disk}`, or stage the volume anew."


def for_shared_disk(vg: VolumeGroup, leg: Leg, disk: str) -> str:
    # By extents, since the pvmove of LVM 2.03.16 does not find a leg's metadata by its name.
    source = shlex.join(vg.ranges(run for run in leg if run.disk == disk))
    return f"Move a leg to a disk that has none: `pvmove --alloc anywhere {source} OTHER`."


def for_stale_metadata(vg: VolumeGroup, newer: Iterable[str]) -> str:
    here = [disk for disk in vg.disks.values() if disk.is_here]
    return (
        f"what {vg.describe(disk.uuid for disk in here)} can tell of group {vg.name} is stale: it has missed "
        f"changes, and may have missed writes, that only {_newer(vg, newer)} can give. Bring that back. "
        f"If it is gone for good, accept old data with `headroom rejoin {here[0].path} --stale --apply`"
    )


def before_overruling(vg: VolumeGroup, newer: Iterable[str]) -> str:
    return (
        f"This GIVES UP the later changes to group {vg.name}, even if {_newer(vg, newer)} should return. "
        "Volumes that were being made are removed, and a thin pool that has changed may never start again."
    )


def _newer(vg: VolumeGroup, disks: Iterable[str]) -> str:
    """A disk that joined later is not in this metadata."""
    return vg.describe(vg.disks.keys() & set(disks) or vg.missing_disks)


def import_command(vg: VolumeGroup) -> str:
    return shlex.join(
        ["headroom", "import", *sorted(disk.path for disk in vg.disks.values() if disk.is_here)]
    )


def for_lost_group(name: str) -> str:
    return f"Bring its disks back. If they are gone for good, run `headroom forget-group {name}`."
