"""What keeps a volume from being opened or removed."""

from csi_driver.errors import HeadroomError, WrongState
from csi_driver.host import mapper, mount_table, stacks, targets, udev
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


def devices_of(group_uuid: str) -> list[str]:
    """The names of a group's active devices, whatever the group is called now."""
    prefix = "LVM-" + group_uuid.replace("-", "")
    found = filter(None, map(mapper.by_number, mapper.numbers().values()))
    return sorted(device.name for device in found if device.uuid.startswith(prefix))


def devices_in_use(group_uuid: str) -> list[str]:
    """Those of them, or of the driver's layers on them, that anything else uses."""
    stack = stacks.upwards(*devices_of(group_uuid))
    mounted = {mount.device.name for mount in mount_table.table() if mount.device}

    def is_used(device: mapper.Mapping) -> bool:
        is_foreign = not device.uuid.startswith("LVM-") and not udev.OUR_DEVICE.fullmatch(device.name)
        is_top = len(stacks.upwards(device.name)) == 1
        return is_foreign or device.name in mounted or (is_top and mapper.stays_open(device.name))

    return sorted(device.name for device in stack if is_used(device))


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
