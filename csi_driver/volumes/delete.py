"""Deleting volumes and snapshots."""

from csi_driver import writer
from csi_driver.errors import Busy, WrongState
from csi_driver.host import mapper
from csi_driver.lvm.changes import activation
from csi_driver.metadata import ids
from csi_driver.metadata.states import Event, State
from csi_driver.node.inventory import Volume
from csi_driver.node.node import Node
from csi_driver.volumes.attach import attachments, ceilings, layers
from csi_driver.volumes.wipe import wipe_job
from csi_driver.waiting import time_left


def delete(node: Node, id_: str, kind: ids.Kind) -> None:
    if ids.kind_of(id_) is not kind:
        return
    with node.operations.locks.hold(id_):
        volume = node.lookup.find(id_)
        if id_ in node.operations.building:
            raise Busy(f"{id_} is still being created")
        if volume is None or volume.record.deleted:
            return
        if volume.visible and kind is ids.Kind.VOLUME:
            refuse_in_use(volume)
        discard(node, volume)


def refuse_in_use(volume: Volume) -> None:
    device = volume.lv.device_name
    if volume.lv.active is None or mapper.open_count(device) is None:
        return
    if held := attachments.mounts_of(volume.id):
        raise WrongState(f"{volume.id} is in use: it is mounted at {str(held[0].point)!r}")
    if any(volume.record.ceilings):
        ceilings.remove(volume.id)
    layers.close_unused(volume.id)
    if mapper.stays_open(device):
        # A call that had no time to wait cannot tell udev from a user.
        raise (WrongState if time_left.get()() > 0 else Busy)(f"{volume.id} is in use: its device is open")


def discard(node: Node, volume: Volume) -> None:
    """Take the volume out of every list now. What takes time is left to the background."""
    group = node.group_of(volume)
    with group.lock.held():
        inventory = group.cache.require()
        current = inventory.get(volume.id)
        if current is None or current.record.deleted:
            return
        wipe_job.refuse_foreign_snapshots(inventory, current)
        idle = current.record.state is State.READY and current.id not in wipe_job.being_read(node)
        removable = writer.is_removable(current) and not activation.awaits_pool(current.vg, current.lv)
        if idle and removable and wipe_job.method(node, current) == "none":
            writer.remove(group, current)
        else:
            writer.update(group, current, Event.DELETE)
            node.jobs.cancel(current.id)
    node.jobs.announce()
