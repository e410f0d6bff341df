"""What an administrator can do about lost disks and legs. None of it removes a volume."""

import shlex
from collections.abc import Iterable

from csi_driver.capacity.extents import Leg
from csi_driver.lvm.model import LogicalVolume, VolumeGroup

FOR_DEAD_POOL = "Stop all users of the thin pool's volumes. Staging one of them then starts the pool anew."
FOR_DEAD_ARRAY = "The kernel's log has the details. LVM cannot mend that: restore from a backup."


def for_missing_disks(vg: VolumeGroup, disks: Iterable[str]) -> str:
    if back := sorted(vg.disks[uuid].path for uuid in disks if vg.disks[uuid].is_here):
        return f"The disk is back: run `vgextend --restoremissing {vg.name} {' '.join(back)}`."
    return "Bring the disk back, or replace it as docs/failures.md says."


def for_refresh(lv: LogicalVolume) -> str:
    if lv.segment_type == "raid10":  # A bare refresh can panic the kernel.
        return 'If the disk is sound, follow "A disk that came back" in docs/failures.md, or stage it anew.'
    # LVM does not refresh an idle pool's legs, but does so with any volume in it.
    what = f"{lv.group}/VOLUME` on a volume in the pool" if lv.is_thin_pool else f"{lv.full_name}`"
    return f"If the disk is sound, run `lvchange --refresh {what}. Staging it anew also mends this."


def for_shared_disk(vg: VolumeGroup, leg: Leg, disk: str) -> str:
    # By extents, since the pvmove of LVM 2.03.16 does not find a leg's metadata by its name.
    source = shlex.join(vg.ranges(run for run in leg if run.disk == disk))
    return f"Move a leg to a disk that has none: `pvmove --alloc anywhere {source} OTHER`."
