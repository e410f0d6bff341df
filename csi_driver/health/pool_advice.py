"""What to do about a thin pool. A pool never shrinks, so wrong advice here cannot be taken back."""

from typing import Literal

from csi_driver.host import targets
from csi_driver.lvm import LogicalVolume, device_name

PoolPart = Literal["data", "metadata"]

_FOR_LOST_LEG = "Mend its lost leg first, as `headroom check` says. It must not grow before that."
_DELETE = "Or delete volumes or snapshots: `headroom volumes` shows what each one uses."
_CLEAR_FLAG = 'global{thin_check_options=["-q","--clear-needs-check-flag"]}'


def for_room(pool: LogicalVolume, part: PoolPart, has_share: bool) -> str:
    if _lacks_a_leg(pool):  # The driver waits for that, and lvextend on such a raid10 can crash the kernel.
        how = _FOR_LOST_LEG
    elif has_share:  # It would then hold more than its share, and nothing would be available.
        how = "Raise the class's share if the others leave room, or add a disk. Never extend it by hand."
    else:
        option = "--size" if part == "data" else "--poolmetadatasize"
        # In the driver's pod, LVM would wait for udev for ever.
        how = (
            f"On the node itself, run `lvextend {option} +SIZE {pool.full_name}`, followed by @TAG if the "
            "class has a diskTag. That space is lost to the group's other classes."
        )
    return f"{how} {_DELETE}" if part == "data" else how


def for_check(pool: LogicalVolume) -> str:
    return (
        "A thin pool that has failed needs a check. Mend the disk, and stop the users of its volumes. Then, "
        f"on the node itself, run `lvchange --activate n --select 'pool_lv={pool.name} || "
        f"lv_name={pool.name}' {pool.group}` and `lvchange --activate y --config '{_CLEAR_FLAG}' "
        f"{pool.full_name} || lvconvert --yes --repair {pool.full_name}`."
    )


def _lacks_a_leg(pool: LogicalVolume) -> bool:
    arrays = (targets.raid(device_name(pool.group, part.name)) for part in pool.parts if part.is_raid)
    is_vacant = any(part.is_raid and not all(part.legs) for part in pool.parts)
    return is_vacant or any(array and array.dropped for array in arrays)
