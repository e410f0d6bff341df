"""Deleting volumes and snapshots."""

import time

from csi_driver.errors import Busy, WrongState
from csi_driver.host import mapper
from csi_driver.lvm import activation
from csi_driver.volumes.attach import attachments
from csi_driver.volumes.state import ids
from csi_driver.volumes.jobs import wiping
from csi_driver.volumes.state.inventory import Volume
from csi_driver.volumes.state.records import State
from csi_driver.volumes.state.store import Store

# udev may open a device for a moment after each change to it.
UDEV_SECONDS = 1.0


def delete(store: Store, id_: str, kind: ids.Kind) -> None:
    if ids.kind_of(id_) is not kind:
        return
    with store.operations.locks.hold(id_):
        volume = store.lookup.find(id_)
        if id_ in store.operations.building:
            raise Busy(f"{id_} is still being created")
        if volume is None or volume.record.deleted:
            return
        if volume.visible and kind is ids.Kind.VOLUME:
            refuse_in_use(volume)
        discard(store, volume)


def refuse_in_use(volume: Volume) -> None:
    device = volume.lv.device_name
    if volume.lv.active is None or mapper.open_count(device) is None:
        return
    if held := attachments.mounts_of(volume.id):
        raise WrongState(f"{volume.id} is in use: it is mounted at {str(held[0].point)!r}")
    attachments.drop_view(volume.id)
    deadline = time.monotonic() + UDEV_SECONDS
    while mapper.open_count(device):
        if time.monotonic() > deadline:
            raise WrongState(f"{volume.id} is in use: its device is open")
        time.sleep(0.05)


def discard(store: Store, volume: Volume) -> None:
    """Take the volume out of every list now. What takes time is left to the background."""
    group = store.group_of(volume)
    with group.lock.held():
        inventory = group.cache.require()
        current = inventory.get(volume.id)
        if current is None or current.record.deleted:
            return
        wiping.refuse_foreign_snapshots(inventory, current)
        idle = current.record.state is State.READY and not wiping.is_read(store, current.id)
        if idle and wiping.method(store, current) == "none" and wiping.is_removable(current):
            activation.remove(current.vg, current.lv)
        else:
            group.update(current, state=State.DELETED)
            store.jobs.cancel(current.id)
    store.jobs.announce()
