"""Erasing what a deleted volume held, and only then giving its extents back."""

import threading
import time
from contextlib import closing

from csi_driver.config import Wipe
from csi_driver.errors import WrongState
from csi_driver.host import blocks
from csi_driver.lvm import commands
from csi_driver.volumes.group import Group
from csi_driver.volumes.ids import Kind
from csi_driver.volumes.inventory import Inventory, Volume
from csi_driver.volumes.records import State
from csi_driver.volumes.store import Store

CHECKPOINT_SECONDS = 10.0
# A long wipe steps aside so often, so that a small one is not kept waiting for hours.
TURN_SECONDS = 300.0


def method(store: Store, volume: Volume) -> Wipe:
    """A thin pool zeroes blocks as it hands them out, where zeroing a thin volume would only fill it."""
    settings = store.class_of(volume)
    return "none" if volume.lv.is_thin else settings.wipe if settings else volume.record.wipe


def is_read(store: Store, id_: str) -> bool:
    """Whether a copy needs this volume. Calls are asked first: one that has ended has left its tags."""
    return id_ in store.sources or any(
        other.record.source == id_
        and (other.record.kind is Kind.SCRATCH or other.record.state in (State.BUILDING, State.COPYING))
        for other in store.known()
    )


def refuse_foreign_snapshots(inventory: Inventory, volume: Volume) -> None:
    """LVM would remove them with their origin. Thin snapshots of a thin volume stand alone."""
    for lv in inventory.foreign():
        if lv.origin == volume.lv.name and not (lv.is_thin and volume.lv.is_thin):
            raise WrongState(f"{volume.id} is in use: {lv.full_name}, which is not ours, is a snapshot of it")


def wipe(store: Store, group: Group, id_: str, stop: threading.Event) -> bool:
    """Wipe and remove a deleted volume, or a scratch volume that no copy needs."""
    with group.locked():
        inventory = group.require()
        volume = inventory.get(id_)
        if volume is None:
            return True
        refuse_foreign_snapshots(inventory, volume)
        how = method(store, volume)
        if how != "none":
            if volume.lv.is_partial:
                raise WrongState("a part of it is on a missing disk, which could come back unwiped")
            if volume.lv.origin:
                commands.split_snapshot(volume.lv)
                volume = group.reread(id_)
            volume = group.update(volume, state=State.WIPING)
    if how != "none" and not _erase(group, volume, how, stop):
        return False
    with group.locked():
        commands.remove(volume.lv)
        group.read()
    return True


def _erase(group: Group, volume: Volume, how: Wipe, stop: threading.Event) -> bool:
    device = commands.open_device(volume.lv).path
    # A caller is waiting for working space to come back. Other wipes leave the disks half of the time.
    paced = volume.record.kind is not Kind.SCRATCH
    started = saved = resumed = time.monotonic()
    with closing(blocks.erase(device, volume.record.wiped_bytes, discard=how == "discard")) as progress:
        for offset in progress:
            now = time.monotonic()
            if now - saved > CHECKPOINT_SECONDS:
                blocks.flush(device)
                volume, saved = group.update(volume, wiped_bytes=offset), now
                if paced and now - started > TURN_SECONDS:
                    return False
            if stop.wait(min(now - resumed, 1.0) if paced else 0):
                return False
            resumed = time.monotonic()
    return True
