"""Undoing a pvmove that version 0.2 of the driver has left unfinished."""

from csi_driver.capacity.extents import per_disk, within
from csi_driver.host import mapper
from csi_driver.lvm import runner
from csi_driver.lvm.model import Pvmove, VolumeGroup, device_name

# A pod cannot reach the host's lvmpolld.
_NO_DAEMON = "global{use_lvmpolld=0}"


def can_abort(vg: VolumeGroup, pvmove: Pvmove) -> bool:
    """LVM reloads no part of a thin pool that has a hole, and would be left halfway."""
    return not any(
        not part.is_raid and not part.disks.isdisjoint(vg.missing_disks)
        for lv in vg.volumes.values()
        if lv.is_thin_pool and within(pvmove.source, lv.inner_runs)
        for part in lv.parts
    )


def abort(vg: VolumeGroup, pvmove: Pvmove) -> None:
    """The volumes stay on the source, which has had every write. `pvmove --abort` itself refuses a group that
    lacks a disk. And LVM passes over a pvmove that is not active, while activating its volume could read from
    the unfinished copy. So an empty device stands in for that."""
    name = device_name(vg.name, pvmove.name)
    if not mapper.is_live(name):
        if mapper.open_count(name) is not None:
            mapper.remove(name)
        sectors = per_disk(pvmove.source).total() * vg.extent_bytes // 512
        mapper.create(name, pvmove.device_uuid, f"0 {sectors} error")
    flags = ("--polloperation=pvmove", "--abort", "--handlemissingpvs", "--interval=0")
    partial = 'activation{activation_mode="partial"}' * bool(vg.missing_disks)
    runner.change(vg.scope, "lvpoll", *flags, f"{vg.name}/{pvmove.name}", overrides=f"{_NO_DAEMON} {partial}")
