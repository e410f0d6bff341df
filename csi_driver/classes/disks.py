"""Which of a group's disks a class may use, and why it may not use the others."""

from collections.abc import Iterable

from csi_driver.capacity import layout_of
from csi_driver.capacity.new_pool import needed_extents
from csi_driver.config import StorageClass, Thin
from csi_driver.lvm import Disk, VolumeGroup


def disks_of(vg: VolumeGroup, settings: StorageClass) -> tuple[str, ...]:
    left_out = extra_partitions(vg, settings)
    return tuple(disk.uuid for disk in _open_disks(vg, settings) if disk not in left_out)


def _open_disks(vg: VolumeGroup, settings: StorageClass) -> list[Disk]:
    return [disk for disk in vg.disks.values() if disk.allocatable and _is_tagged(disk, settings)]


def is_redundant(settings: StorageClass) -> bool:
    layout = settings.layout
    return bool(layout_of(layout.backing if isinstance(layout, Thin) else layout).metadata_extents)


def extra_partitions(vg: VolumeGroup, settings: StorageClass) -> list[Disk]:
    """Legs are kept apart by LVM's disks, so a redundant class uses only the largest on each drive."""
    partitions = [disk for disk in _open_disks(vg, settings) if disk.drive]
    largest = {disk.drive: disk for disk in sorted(partitions, key=lambda disk: (disk.extents, disk.uuid))}
    return [disk for disk in partitions if disk is not largest[disk.drive] and is_redundant(settings)]


def why_left_out(partitions: Iterable[str]) -> str:
    return f"a redundant class uses only one partition of each drive, and so not {', '.join(partitions)}"


def _is_tagged(disk: Disk, settings: StorageClass) -> bool:
    return settings.disk_tag is None or settings.disk_tag in disk.tags


def closed_disks(vg: VolumeGroup, settings: StorageClass) -> list[str]:
    """The names of those that the class would use, but for `pvchange --allocatable n`."""
    closed = (disk for disk in vg.disks.values() if not disk.allocatable and not disk.missing)
    return sorted(disk.name for disk in closed if _is_tagged(disk, settings))


def how_to_open(closed: list[str]) -> str:
    return f"LVM may not allocate on {', '.join(closed)}: `pvchange -xy {' '.join(closed)}` allows it"


def free_extents_of(vg: VolumeGroup, settings: StorageClass) -> dict[str, int]:
    return {disk: sum(run.length for run in vg.disks[disk].free) for disk in disks_of(vg, settings)}


def pool_extents(vg: VolumeGroup, size_bytes: int) -> int:
    """What a new thin pool of this size would take from the group."""
    has_spare = any(lv.is_thin_pool for lv in vg.volumes.values())
    return needed_extents(size_bytes, vg.extent_bytes, has_spare)


def pool_shortfall(vg: VolumeGroup, settings: StorageClass) -> str | None:
    """What the class's disks lack for its thin pool to be created. None if it fits, or has no size."""
    thin = settings.layout
    if not isinstance(thin, Thin) or not thin.size:
        return None
    needed, free = pool_extents(vg, thin.size), sum(free_extents_of(vg, settings).values())
    if needed <= free:
        return None
    disks = f"the disks tagged {settings.disk_tag}" if settings.disk_tag else "its disks"
    more = "tag another disk" if settings.disk_tag else "add a disk"
    return (
        f"with its metadata it takes {needed * vg.extent_bytes} bytes, and {disks} have "
        f"{free * vg.extent_bytes} free, so lower its size or {more}"
    )
