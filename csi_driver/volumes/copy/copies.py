"""Starting a snapshot, a clone or a restore: allocating the copy, and fixing the moment that it holds."""

import time

from csi_driver.capacity import Hints
from csi_driver.classes import backend_of, backend_under, sectors
from csi_driver.classes.space import Space
from csi_driver.engine import Changes, Context, Runner
from csi_driver.errors import Exhausted, HeadroomError, NotFound, Unavailable, WrongState
from csi_driver.metadata import Event, Kind, Record, State
from csi_driver.node import Inventory, Pending, Volume
from csi_driver.volumes.copy import temporary_snapshots

MAX_COPIES_PER_GROUP = 16


def failure_of(volume: Volume) -> HeadroomError:
    what = f"the copy of {volume.record.source}" if volume.record.source else "zeroing the volume"
    message = f"{what} failed: {volume.record.failure}"
    if volume.record.kind is Kind.SNAPSHOT:
        # Kubernetes' snapshotter takes the other two for work in progress, and would never delete it.
        return WrongState(f"{message}. Delete snapshot {volume.id}, and take a new one")
    return (Exhausted if volume.record.overflowed else Unavailable)(message)


def allocate_copy(context: Context, record: Record, size_bytes: int, source: Volume) -> Volume:
    """With the group locked: make the volume that `begin` is to fill. In the source's own thin pool
    that is a thin snapshot, and is ready at once."""
    writer, group, inventory = context.writer, context.group, context.inventory
    capacity = Space(group, inventory, record.class_name, Hints.parse(record.hints)).for_volume(size_bytes)
    backend = backend_of(group.classes[record.class_name])
    if not backend_under(source.lv).copies_by_snapshot(source, group, record):
        if len(inventory.where(State.COPYING)) >= MAX_COPIES_PER_GROUP:
            raise Pending(f"{MAX_COPIES_PER_GROUP} copies into group {group.name} are running")
        volume = backend.allocate(context, capacity, record, size_bytes)
        if record.kind is Kind.VOLUME:
            sectors.refuse_copy(writer, source, volume)
        return volume
    source = _current(inventory, record, size_bytes)
    volume = writer.snapshot(source, record, [])
    if volume.size_bytes < size_bytes:
        volume = backend.grow(context, capacity, volume, size_bytes)
    return writer.update(volume, Event.FINISH_BUILDING, **_inherited(record, source))


def begin(runner: Runner, volume: Volume) -> Volume:
    """Fix the moment that the volume is to hold, and leave the copying to the background."""
    if volume.record.state is State.READY:
        return volume
    source = runner.node.lookup.find(volume.record.source)
    if source is None:
        raise NotFound(f"{volume.record.source} is no longer on this node")
    group = runner.node.group_of(source)
    # Staging writes a volume's tags under this lock too, so they match the contents that are fixed.
    with group.lock.held():
        inventory = runner.settle(group) or group.cache.require()
        source = _current(inventory, volume.record, volume.size_bytes)
        if source.record.kind is Kind.VOLUME:
            if source.record.content == "xfs" and not source.record.source:
                source = runner.writer.update(source, has_copies=True)
            temporary_snapshots.create(runner, inventory, source, serves=volume.id)
    try:
        return runner.writer.update(volume, Event.START_COPY, **_inherited(volume.record, source))
    finally:
        runner.node.jobs.announce()


def _current(inventory: Inventory, record: Record, size_bytes: int) -> Volume:
    source = inventory.get(record.source)
    if source is None or source.record.state is State.WIPING:
        raise NotFound(f"{record.source} is no longer on this node")
    if source.size_bytes > size_bytes:
        raise Unavailable(f"{source.id} grew while its copy was being prepared")
    return source


def _inherited(record: Record, source: Volume) -> Changes:
    changes = Changes(content=source.record.content, filled_bytes=source.record.filled_bytes)
    if record.kind is Kind.SNAPSHOT:
        changes["taken_ns"], changes["requested_bytes"] = time.time_ns(), source.record.requested_bytes
    else:
        changes["needs_new_uuid"] = True
    return changes
