"""Erasing what a deleted volume held, and only then giving its extents back."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from csi_driver import writer
from csi_driver.capacity.extents import Run, per_disk
from csi_driver.classes.backends import backend_under
from csi_driver.config import Wipe
from csi_driver.engine.step import Activity, Task
from csi_driver.errors import ProgramFailed, WrongState
from csi_driver.host import blocks, mapper
from csi_driver.lvm import redundancy
from csi_driver.lvm import settings as lvm_settings
from csi_driver.lvm.changes import activation, commands
from csi_driver.lvm.changes.activation import Incomplete
from csi_driver.metadata.ids import Kind
from csi_driver.metadata.states import Event, State
from csi_driver.node.group import Group
from csi_driver.node.inventory import Inventory, Volume
from csi_driver.node.node import Node
from csi_driver.volumes.wipe import unwiped
from csi_driver.waiting import poll

CHECKPOINT_SECONDS = 10.0
# A long wipe steps aside so often, so that a small one is not kept waiting for hours.
TURN_SECONDS = 300.0
# A wipe waits so long for a leg that is being rebuilt, and then lets others go first.
REBUILD_SECONDS = 10.0


def due(inventory: Inventory, activity: Activity) -> Iterator[Task]:
    """One at a time to spare the disks, and the smallest first to give space back soonest."""
    deleted = [each for each in inventory.where(State.DELETED, State.WIPING) if not each.record.serves]
    if deleted and not any(volume.id in activity.running for volume in deleted):
        held_back = activity.being_read | activity.paused
        first = min(
            deleted, key=lambda each: (each.id in held_back, each.lv.size_bytes - each.record.wiped_bytes)
        )
        yield Task(first.id, first.id, blocked=first.id in held_back)


def method(node: Node, volume: Volume) -> Wipe:
    settings = None if volume.record.zeroes_for else node.class_of(volume)
    return backend_under(volume.lv).wipe_method(settings.wipe if settings else volume.record.wipe)


def being_read(node: Node) -> frozenset[str]:
    """The IDs that copies need. Running calls are checked before tags. A call writes its tags before it ends,
    so this order cannot miss it."""
    by_calls = node.operations.sources.now()
    return by_calls | sources_of(node.lookup.known())


def sources_of(volumes: Iterable[Volume]) -> frozenset[str]:
    return frozenset(
        record.source
        for record, _, _ in volumes
        if record.source and (record.serves or record.state in (State.BUILDING, State.COPYING))
    )


def refuse_foreign_snapshots(inventory: Inventory, volume: Volume) -> None:
    """LVM would remove them with their origin. Thin snapshots of a thin volume stand alone."""
    for lv in inventory.foreign():
        if lv.origin == volume.lv.name and not (lv.is_thin and volume.lv.is_thin):
            raise WrongState(f"{volume.id} is in use: {lv.full_name}, which is not ours, is a snapshot of it")


def run(node: Node, group: Group, id_: str, stop: threading.Event) -> bool:
    """Wipe and remove a deleted volume, or a temporary snapshot that no copy needs."""
    with group.lock.held():
        inventory = group.cache.require()
        volume = inventory.get(id_)
        if volume is None:
            return True
        if not (volume.record.deleted or volume.record.serves):
            raise WrongState("it is not deleted")
        refuse_foreign_snapshots(inventory, volume)
        how = method(node, volume)
        # A temporary snapshot does not wait, since it would keep a replacement from giving the pool up.
        if not volume.record.serves and activation.awaits_pool(volume.vg, volume.lv):
            raise WrongState(f"its thin pool {volume.lv.pool} has failed, or lacks a disk")
        if how == "none":
            _remove(group, volume)
            return True
        if unwiped.is_in_the_way(volume) or _cannot_be_wiped_in_place(volume):
            unwiped.note(inventory, volume)
            _remove(group, volume)
            return True
        _refuse_missing(volume)
        if volume.record.serves:
            volume = _split_off(group, volume)
        if volume.record.state is not State.WIPING:
            event = Event.RELEASE if volume.record.serves else Event.START_WIPE
            volume = writer.update(group, volume, event, wipe=how)
        elif volume.record.wipe != how:  # What was only discarded is not zeros.
            volume = writer.update(group, volume, wipe=how, wiped_bytes=0)
    if not _erase(group, volume, how, stop):
        return False
    with group.lock.held():
        volume = group.cache.reread(id_)
        _require_every_leg(volume)
        if how == "zero" and (zeros := _zeroed_runs(volume)):
            group.zeros.add(volume.vg, zeros)
        _remove(group, volume)
    return True


def _zeroed_runs(volume: Volume) -> list[Run]:
    """The extents that zeroing the device has reached in full, and that stay zeros once they are freed.
    None with parity, which can stay wrong."""
    if lvm_settings.current().discards_freed and not volume.record.zeroes_for:
        return []
    lv, device = volume.lv, mapper.by_name(volume.lv.device_name)
    copies = {"linear": 1, "striped": 1, "raid1": len(lv.legs), "raid10": 2}.get(lv.segment_type, 0)
    runs = [run for leg in lv.legs for run in leg[lv.parts[0].is_raid :]]
    reached = copies * device.size_bytes if device else 0
    return runs if per_disk(runs).total() * volume.vg.extent_bytes == reached else []


def _split_off(group: Group, volume: Volume) -> Volume:
    """Turn a temporary snapshot into a plain volume, whose device has the chunks that it had saved."""
    if volume.lv.origin:
        try:
            commands.split_snapshot(volume.lv)
        except ProgramFailed:
            if group.cache.reread(volume.id).lv.origin:
                raise
        volume = group.cache.reread(volume.id)
    # If LVM finds the origin suspended, it commits the split, leaves this device as it was, and fails.
    if mapper.target_status(volume.lv.device_name, "snapshot") is not None:
        commands.deactivate(volume.lv)
    return volume


def _remove(group: Group, volume: Volume) -> None:
    writer.remove(group, volume)
    group.cache.catch_up()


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
    rebuilt = poll(
        lambda: not redundancy.examine(volume.vg, volume.lv).rebuilding, REBUILD_SECONDS, pause=0.2
    )
    if not rebuilt and not stop.is_set():
        raise WrongState("a leg is being rebuilt")


def _erase(group: Group, volume: Volume, how: Wipe, stop: threading.Event) -> bool:
    device = activation.open_for_sole_use(volume.vg, volume.lv).path
    _await_rebuild(volume, stop)
    if stop.is_set():
        return False
    _require_every_leg(volume)
    # A caller is waiting for a temporary snapshot to go. Other wipes pause, and use half of the disk's time.
    paced = volume.record.kind is not Kind.TEMPORARY
    started = saved = resumed = time.monotonic()
    with closing(_eraser(volume, device, how)) as progress:
        for done in progress:
            now = time.monotonic()
            if now - saved > CHECKPOINT_SECONDS:
                blocks.flush(device)
                _require_every_leg(volume)
                volume, saved = writer.update(group, volume, wiped_bytes=done.stop), now
                if paced and now - started > TURN_SECONDS:
                    return False
            # A discard covers far more at once, and writes none of it.
            group.rate_limit.pay(min(len(done), blocks.ZERO_CHUNK_BYTES), stop)
            if stop.wait(min(now - resumed, 1.0) if paced and not group.rate_limit.ceiling else 0):
                return False
            resumed = time.monotonic()
    return True


def _eraser(volume: Volume, device: Path, how: Wipe) -> blocks.Progress:
    """Most of a copy's temporary snapshot has never been written to, and reading it spares the disk."""
    start = volume.record.wiped_bytes
    if how == "zero" and volume.record.serves and volume.record.source and not volume.lv.parts[0].is_raid:
        return blocks.ensure_zeros(device, [range(start, volume.size_bytes)], [device])
    return blocks.erase(device, start, discard=how == "discard")
