"""Erasing what a deleted volume held, and only then giving its extents back."""

import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from csi_driver.capacity import Run, per_disk, without
from csi_driver.classes import backend_under
from csi_driver.config import Wipe
from csi_driver.engine import Activity, Context, Job, Situation, Writer
from csi_driver.errors import ProgramFailed, WrongState
from csi_driver.host import blocks, mapper
from csi_driver.lvm import redundancy
from csi_driver.lvm import settings as lvm_settings
from csi_driver.lvm.usage import Incomplete
from csi_driver.metadata import Event, Kind, State
from csi_driver.node import Inventory, Node, Volume
from csi_driver.node.pace import Pace, Urgency
from csi_driver.volumes.wipe import legs
from csi_driver.waiting import Stopped, poll

CHECKPOINT_SECONDS = 10.0
# A long wipe steps aside so often, so that a small one is not kept waiting for hours.
TURN_SECONDS = 300.0
# A wipe waits so long for a leg that is being rebuilt, and then lets others go first.
REBUILD_SECONDS = 10.0


@dataclass(frozen=True)
class WipeVolume(Job):
    """Wipe and remove a deleted volume."""

    kind = "wipe"

    def ready(self, now: Situation) -> bool:
        return super().ready(now) and self.id not in now.activity.being_read

    def bytes_left(self, inventory: Inventory) -> int:
        volume = inventory.volumes[self.id]
        return volume.lv.size_bytes - volume.record.wiped_bytes

    def run(self, context: Context) -> None:
        group, writer = context.group, context.writer
        with group.lock.held():
            volume = _begin(context, self.id)
        if volume is None:
            return
        _erase(context, volume)
        with group.lock.held():
            how, volume = volume.record.wipe, group.cache.reread(self.id)
            _require_every_leg(volume)
            if how == "zero" and (volume.record.zeroes_for or not lvm_settings.current().discards_freed):
                zeros = _zeroed_runs(volume)
                group.zeros.add(volume.vg, zeros, unread=without(volume.lv.runs, zeros))
            writer.remove(volume)


def due(inventory: Inventory, activity: Activity) -> Iterator[Job]:
    """One at a time to spare the disks, and the smallest first to give space back soonest."""
    deleted = inventory.where(State.DELETED, State.WIPING)
    wipes = [WipeVolume(each.id) for each in deleted if not each.record.serves]
    now = Situation(inventory, activity)
    if wipes and not any(wipe.key in activity.running for wipe in wipes):
        yield min(wipes, key=lambda wipe: (not wipe.ready(now), wipe.bytes_left(inventory)))


def method(node: Node, volume: Volume) -> Wipe:
    settings = None if volume.record.zeroes_for else node.class_of(volume)
    return backend_under(volume.lv).wipe_method(settings.wipe if settings else volume.record.wipe)


def _begin(context: Context, id_: str) -> Volume | None:
    """With the group locked: the volume in the state WIPING. None if it has been removed instead."""
    inventory, writer = context.inventory, context.writer
    volume = inventory.get(id_)
    if volume is None:
        return None
    if not (volume.record.deleted or volume.record.serves):
        raise WrongState("it is not deleted")
    inventory.refuse_foreign_snapshots(volume)
    how = method(context.node, volume)
    if how == "none":
        writer.remove(volume)
        return None
    if _is_in_the_way(volume) or _cannot_be_wiped_in_place(writer, volume):
        runs = (*volume.lv.runs, *volume.lv.inner_runs)
        writer.update_group(inventory.vg, inventory.tags.with_unwiped(set(runs), volume.record.class_name))
        writer.remove(volume)
        return None
    _refuse_missing(volume)
    if volume.record.serves:
        volume = _split_off(context, volume)
    if volume.record.state is not State.WIPING:
        return writer.update(volume, Event.RELEASE if volume.record.serves else Event.START_WIPE, wipe=how)
    # What was only discarded is not zeros.
    return volume if volume.record.wipe == how else writer.update(volume, wipe=how, wiped_bytes=0)


def _is_in_the_way(volume: Volume) -> bool:
    """Whether this is a temporary snapshot that has to go now, though it can be wiped only later."""
    missing = set(volume.vg.missing_disks)
    touches_missing = bool(missing & volume.vg.disks_under(volume.lv))
    return bool(volume.record.serves and missing and (volume.lv.origin or touches_missing))


def _zeroed_runs(volume: Volume) -> list[Run]:
    """The extents that zeroing the device has reached in full. None with parity, which can stay wrong."""
    lv, device = volume.lv, mapper.by_name(volume.lv.device_name)
    copies = {"linear": 1, "striped": 1, "raid1": len(lv.legs), "raid10": 2}.get(lv.segment_type, 0)
    runs = [run for leg in lv.legs for run in leg[lv.parts[0].is_raid :]]
    reached = copies * device.size_bytes if device else 0
    return runs if per_disk(runs).total() * volume.vg.extent_bytes == reached else []


def _split_off(context: Context, volume: Volume) -> Volume:
    """Turn a temporary snapshot into a plain volume, whose device has the chunks that it had saved."""
    if volume.lv.origin:
        try:
            context.writer.split_snapshot(volume.lv)
        except ProgramFailed:
            if context.group.cache.reread(volume.id).lv.origin:
                raise
        volume = context.group.cache.reread(volume.id)
    # If LVM finds the origin suspended, it commits the split, leaves this device as it was, and fails.
    if mapper.target_status(volume.lv.device_name, "snapshot") is not None:
        context.writer.deactivate(volume.lv)
    return volume


def _cannot_be_wiped_in_place(writer: Writer, volume: Volume) -> bool:
    if volume.lv.is_cached and volume.vg.missing_disks:
        raise WrongState("it has a cache, and can be wiped only once its group has all its disks")
    return volume.lv.is_cached or _is_dead_array(writer, volume)


def _is_dead_array(writer: Writer, volume: Volume) -> bool:
    """Whether it once lost more legs than it survives. It then takes no writes, even with all its disks."""
    if volume.vg.missing_disks or not volume.lv.segment_type.startswith("raid"):
        return False
    try:
        writer.open_device(volume)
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


def _erase(context: Context, volume: Volume) -> None:
    stop = context.stop
    device = context.writer.open_device(volume, for_sole_use=True).path
    rebuilt = poll(
        lambda: not redundancy.examine(volume.vg, volume.lv).rebuilding, REBUILD_SECONDS, pause=0.2
    )
    stop.check()
    if not rebuilt:
        raise WrongState("a leg is being rebuilt")
    _require_every_leg(volume)
    # A copy or a growth is waiting for a temporary volume to go.
    is_chore = volume.record.kind is not Kind.TEMPORARY
    pace = Pace({context.group: volume.vg.disks_under(volume.lv)}, stop)
    started = saved = time.monotonic()

    def urgency() -> Urgency:
        if volume.record.zeroes_for or context.group.is_short_of_room:
            return Urgency.URGENT
        return Urgency.CHORE if is_chore else Urgency.AWAITED

    with closing(_eraser(volume, device)) as progress:
        for done in progress:
            now = time.monotonic()
            if now - saved > CHECKPOINT_SECONDS:
                blocks.flush(device)
                _require_every_leg(volume)
                volume, saved = context.writer.update(volume, wiped_bytes=done.stop), now
                if is_chore and now - started > TURN_SECONDS:
                    raise Stopped
            # A discard covers far more at once, and writes none of it.
            pace.after(min(len(done), blocks.ZERO_CHUNK_BYTES), urgency)


def _eraser(volume: Volume, device: Path) -> blocks.Progress:
    """Most of a copy's temporary snapshot has never been written to, and reading it spares the disk."""
    start, how = volume.record.wiped_bytes, volume.record.wipe
    if how == "zero" and volume.record.serves and volume.record.source and not volume.lv.parts[0].is_raid:
        return blocks.ensure_zeros(device, [range(start, volume.size_bytes)], [device])
    if how == "zero" and legs.can_zero_themselves(volume):
        return legs.zero(volume, device, start)
    return blocks.erase(device, start, discard=how == "discard")
