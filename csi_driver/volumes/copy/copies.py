"""Starting a snapshot, a clone or a restore: allocating the copy, and fixing the moment that it holds."""

import time
from contextlib import suppress

from csi_driver import writer
from csi_driver.capacity.hints import Hints
from csi_driver.classes import sectors, space
from csi_driver.classes.backends import backend_of, backend_under
from csi_driver.engine.runner import reconcile
from csi_driver.errors import Exhausted, HeadroomError, NotFound, ProgramFailed, Unavailable, WrongState
from csi_driver.host import mount_table, mounts, throttle
from csi_driver.host.programs import run
from csi_driver.metadata import ids
from csi_driver.metadata.ids import Kind
from csi_driver.metadata.states import Event, State
from csi_driver.metadata.volume_tags import Record
from csi_driver.node.group import Group
from csi_driver.node.inventory import Inventory, Volume
from csi_driver.node.jobs import Pending
from csi_driver.node.node import Node
from csi_driver.volumes.copy import temporary_snapshots
from csi_driver.volumes.copy.transfer import OVERFLOW_PREFIX

MAX_COPIES_PER_GROUP = 16


def failure_of(volume: Volume) -> HeadroomError:
    what = f"the copy of {volume.record.source}" if volume.record.source else "zeroing the volume"
    message = f"{what} failed: {volume.record.failure}"
    if volume.record.kind is Kind.SNAPSHOT:
        # Kubernetes' snapshotter takes the other two for work in progress, and would never delete it.
        return WrongState(f"{message}. Delete snapshot {volume.id}, and take a new one")
    return (Exhausted if volume.record.failure.startswith(OVERFLOW_PREFIX) else Unavailable)(message)


def flush(source: Volume) -> None:
    """LVM's snapshot writes out the filesystem on its origin, but not one that lies above encryption."""
    if source.record.is_encrypted and (device := source.data_device()):
        # One that has stopped cannot be written out, and is copied as it is.
        with throttle.lifted(device), mounts.kept_mounted(device), suppress(ProgramFailed):
            mount = next(iter(mount_table.filesystems_on(device.number)), None)
            run("sync", *(("--file-system", str(mount.point)) if mount else (str(device.path),)))


def allocate_copy(
    group: Group, inventory: Inventory, record: Record, size_bytes: int, source: Volume
) -> Volume:
    """With the group locked: make the volume that `begin` is to fill. In the source's own thin pool
    that is a thin snapshot, and is ready at once."""
    capacity = space.for_volume(group, inventory, record.class_name, size_bytes, Hints.parse(record.hints))
    backend = backend_of(group.classes[record.class_name])
    if not backend_under(source.lv).copies_by_snapshot(source, group, record):
        if len(inventory.where(State.COPYING)) >= MAX_COPIES_PER_GROUP:
            raise Pending(f"{MAX_COPIES_PER_GROUP} copies into group {group.name} are running")
        volume = backend.allocate(group, inventory.vg, capacity, record, size_bytes)
        if record.kind is Kind.VOLUME:
            sectors.refuse_copy(source, volume)
        return volume
    source = _current(inventory, record, size_bytes)
    backend.snapshot(source, ids.lv_name_of(record.id), writer.first_tags(record, Event.CREATE), borrow=list)
    volume = group.cache.reread(record.id)
    if volume.size_bytes < size_bytes:
        volume = backend.grow(group, capacity, volume, size_bytes)
    return writer.update(group, volume, Event.FINISH_BUILDING, **_inherited(record, source))


def begin(node: Node, volume: Volume) -> Volume:
    """Fix the moment that the volume is to hold, and leave the copying to the background."""
    if volume.record.state is State.READY:
        return volume
    source = node.lookup.find(volume.record.source)
    if source is None:
        raise NotFound(f"{volume.record.source} is no longer on this node")
    # Staging writes a volume's tags under this lock too, so they match the contents that are fixed.
    with node.group_of(source).lock.held():
        inventory = reconcile(node, node.group_of(source)) or node.group_of(source).cache.require()
        source = _current(inventory, volume.record, volume.size_bytes)
        if source.record.kind is Kind.VOLUME:
            if source.record.content == "xfs" and not source.record.source:
                source = writer.update(node.group_of(source), source, has_copies=True)
            temporary_snapshots.create(node, inventory, source, serves=volume.id)
    try:
        node.group_of(source).cache.catch_up()
        changes = _inherited(volume.record, source)
        return writer.update(node.group_of(volume), volume, Event.START_COPY, **changes)
    finally:
        node.jobs.announce()


def _current(inventory: Inventory, record: Record, size_bytes: int) -> Volume:
    source = inventory.get(record.source)
    if source is None or source.record.state is State.WIPING:
        raise NotFound(f"{record.source} is no longer on this node")
    if source.size_bytes > size_bytes:
        raise Unavailable(f"{source.id} grew while its copy was being prepared")
    return source


def _inherited(record: Record, source: Volume) -> writer.Changes:
    changes = writer.Changes(content=source.record.content, filled_bytes=source.record.filled_bytes)
    if record.kind is Kind.SNAPSHOT:
        changes["taken_ns"], changes["requested_bytes"] = time.time_ns(), source.record.requested_bytes
    else:
        changes["needs_new_uuid"] = True
    return changes
