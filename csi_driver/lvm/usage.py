"""What keeps a volume from being opened or removed."""

from csi_driver.errors import HeadroomError, WrongState
from csi_driver.host import mapper, mount_table, targets
from csi_driver.lvm import redundancy
from csi_driver.lvm.model import LogicalVolume, VolumeGroup


class Incomplete(WrongState):
    """Some of the volume's data cannot be had from the disks that are here."""


class SourceUnreadable(HeadroomError):
    """The source of a move gave errors."""


def in_use(volumes: list[LogicalVolume]) -> bool:
    # A raw volume's node is mounted without being opened.
    mounted = {mount.device.uuid for mount in mount_table.table() if mount.device}
    return any(mapper.open_count(lv.device_name) or lv.device_uuid in mounted for lv in volumes)


def awaits_pool(vg: VolumeGroup, lv: LogicalVolume) -> bool:
    """Whether it is a thin volume whose pool has failed, or cannot run for lack of a disk. LVM would remove
    it and fail to tell the pool, which would then keep its blocks until its next change."""
    if not lv.is_thin:
        return False
    status = targets.thin_pool(vg.holder_of(lv).device_name)
    if status and status.mode is targets.PoolMode.FAILED:
        return True
    if not vg.missing_disks:
        return False
    state = redundancy.examine(vg, lv)
    return bool(state.missing_disks) and not (state.active and state.readable and not state.stale_disks)
