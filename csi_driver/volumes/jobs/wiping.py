"""Erasing what a deleted volume held, and only then giving its extents back."""

import threading
import time
from contextlib import closing

from csi_driver.config import Wipe
from csi_driver.errors import WrongState
from csi_driver.host import blocks
from csi_driver.lvm import activation, commands, freezing, redundancy
from csi_driver.lvm.activation import Incomplete
from csi_driver.volumes.state import records
from csi_driver.volumes.jobs import unwiped
from csi_driver.volumes.state.group import Group
from csi_driver.volumes.state.ids import Kind
from csi_driver.volumes.state.inventory import Inventory, Volume
from csi_driver.volumes.state.records import State
from csi_driver.volumes.state.store import Store

CHECKPOINT_SECONDS = 10.0
# A long wipe steps aside so often, so that a small one is not kept waiting for hours.
TURN_SECONDS = 300.0
# A wipe waits so long for a leg that is being rebuilt, and then lets others go first.
REBUILD_SECONDS = 10.0


def method(store: Store, volume: Volume) -> Wipe:
    """A thin pool zeroes blocks as it hands them out, where zeroing a thin volume would only fill it."""
    settings = store.class_of(volume)
    return "none" if volume.lv.is_thin else settings.wipe if settings else volume.record.wipe


def is_read(store: Store, id_: str) -> bool:
    """Whether a copy needs this volume. Calls are asked first: one that has ended has left its tags."""
    return id_ in store.operations.sources or any(
        other.record.source == id_
        and (other.record.kind is Kind.TEMPORARY or other.record.state in (State.BUILDING, State.COPYING))
        for other in store.lookup.known()
    )


def refuse_foreign_snapshots(inventory: Inventory, volume: Volume) -> None:
    """LVM would remove them with their origin. Thin snapshots of a thin volume stand alone."""
    for lv in inventory.foreign():
        if lv.origin == volume.lv.name and not (lv.is_thin and volume.lv.is_thin):
            raise WrongState(f"{volume.id} is in use: {lv.full_name}, which is not ours, is a snapshot of it")


def is_removable(volume: Volume) -> bool:
    """False while its tags list other extents that are yet to be wiped."""
    return not records.read_unwiped(volume.lv.tags)


def wipe(store: Store, group: Group, id_: str, stop: threading.Event) -> bool:
    """Wipe and remove a deleted volume, or a scratch volume that no copy needs."""
    with group.lock.held():
        inventory = group.cache.require()
        volume = inventory.get(id_)
        if volume is None:
            return True
        refuse_foreign_snapshots(inventory, volume)
        how = method(store, volume)
        if how == "none":
            _remove(group, volume)
            return True
        if unwiped.is_in_the_way(volume) or _cannot_be_wiped_in_place(volume):
            unwiped.note(inventory, volume)
            _remove(group, volume)
            return True
        _refuse_missing(volume)
        if volume.lv.origin:
            with freezing.suspendable(volume.vg.volumes[volume.lv.origin]):
                commands.split_snapshot(volume.lv)
            volume = group.cache.reread(id_)
        volume = group.update(volume, state=State.WIPING)
    if not _erase(group, volume, how, stop):
        return False
    with group.lock.held():
        volume = group.cache.reread(id_)
        _require_every_leg(volume)
        _remove(group, volume)
    return True


def _remove(group: Group, volume: Volume) -> None:
    if not is_removable(volume):
        raise WrongState("its tags list other extents that are yet to be wiped")
    activation.remove(volume.vg, volume.lv)
    group.cache.read()


def _cannot_be_wiped_in_place(volume: Volume) -> bool:
    if volume.lv.is_cached and volume.vg.missing_disks:
        raise WrongState("it has a cache, and can be wiped only once its group has all its disks")
    return volume.lv.is_cached or _is_dead_array(volume)


def _is_dead_array(volume: Volume) -> bool:
    """Whether it once lost more legs than it survives. It then takes no writes, even with all its disks."""
    if volume.vg.missing_disks or not volume.lv.segment_type.startswith("raid"):
        return False
    try:
        volume.open_device()
    except Incomplete:
        return True
    return False


def _refuse_missing(volume: Volume) -> None:
    if missing := redundancy.examine(volume.vg, volume.lv).missing_disks:
        raise WrongState(f"a part of it is on {volume.vg.describe(missing)}, which could come back unwiped")


def _require_every_leg(volume: Volume) -> None:
    """A write to a RAID volume succeeds even if it misses a leg. But the kernel then drops that leg, and
    does not take it back by itself. So every leg has what was flushed before this check."""
    _refuse_missing(volume)
    state = redundancy.examine(volume.vg, volume.lv)
    if not state.active or state.needs_refresh or state.rebuilding:
        raise WrongState("a disk dropped out, so a leg may have missed the wipe")


def _await_rebuild(volume: Volume, stop: threading.Event) -> None:
    deadline = time.monotonic() + REBUILD_SECONDS
    while redundancy.examine(volume.vg, volume.lv).rebuilding and not stop.wait(0.2):
        if time.monotonic() > deadline:
            raise WrongState("a leg is being rebuilt")


def _erase(group: Group, volume: Volume, how: Wipe, stop: threading.Event) -> bool:
    device = activation.open_for_sole_use(volume.vg, volume.lv).path
    _await_rebuild(volume, stop)
    if stop.is_set():
        return False
    _require_every_leg(volume)
    # A caller is waiting for working space to come back. Other wipes leave the disks half of the time.
    paced = volume.record.kind is not Kind.TEMPORARY
    started = saved = resumed = time.monotonic()
    with closing(blocks.erase(device, volume.record.wiped_bytes, discard=how == "discard")) as progress:
        for offset in progress:
            now = time.monotonic()
            if now - saved > CHECKPOINT_SECONDS:
                blocks.flush(device)
                _require_every_leg(volume)
                volume, saved = group.update(volume, wiped_bytes=offset), now
                if paced and now - started > TURN_SECONDS:
                    return False
            if stop.wait(min(now - resumed, 1.0) if paced else 0):
                return False
            resumed = time.monotonic()
    return True
