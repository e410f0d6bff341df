"""The job that takes a snapshot, a clone, a restored volume or a new raw one from `copying` to `ready`."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Unpack

from csi_driver import writer
from csi_driver.disks.replace import rebuild
from csi_driver.engine.step import Activity, Task
from csi_driver.errors import HeadroomError
from csi_driver.lvm import redundancy
from csi_driver.lvm.changes import commands
from csi_driver.lvm.changes.activation import Incomplete
from csi_driver.metadata.ids import Kind
from csi_driver.metadata.states import Event, State
from csi_driver.node.group import Group
from csi_driver.node.inventory import Inventory, Volume
from csi_driver.node.lookup import Gone
from csi_driver.node.node import Node
from csi_driver.volumes.copy.transfer import OVERFLOW, Lost, Transfer
from csi_driver.volumes.wipe import wipe_job

log = logging.getLogger(__name__)

_UNFINISHED = (State.COPYING, State.COPIED)


def due(inventory: Inventory, activity: Activity) -> Iterator[Task]:
    for volume in inventory.where(*_UNFINISHED):
        if volume.id not in activity.running:
            yield Task(volume.id, volume.id, blocked=volume.id in activity.paused)


def run(node: Node, group: Group, id_: str, stop: threading.Event) -> bool:
    """Copy, remove the temporary snapshot, zero what was left out, and only then call the copy ready."""
    volume = group.cache.reread(id_)
    if volume.record.state not in _UNFINISHED:
        return True
    try:
        source = node.lookup.find(volume.record.source) if volume.record.source else None
    except Gone:  # This group must not wait for that one.
        source = None
    candidates = node.group_of(source).cache.require().temporary() if source else []
    temporary = next((each for each in candidates if each.record.serves == id_), None)
    origin = source if source and source.record.kind is Kind.SNAPSHOT else temporary
    transfer = Transfer(node, volume, stop)

    def succeeds(work: Callable[[], None], reads: Volume | None) -> bool:
        try:
            work()
        except (Lost, Incomplete) as error:
            reason = _reason(node, volume, reads, error)
            log.error("the copy of %s to %s failed: %s", volume.record.source, id_, reason)
            # At once. After a reboot, a snapshot that missed writes while its disk was away looks valid.
            _advance(group, id_, Event.FAIL_COPY, failure=reason, has_gaps=False)
            return False
        return not stop.is_set()

    whole = volume.record.state is State.COPIED
    if not whole:
        whole = succeeds(lambda: transfer.copy_from(origin), temporary)
        if whole and (temporary or transfer.must_zero):
            _advance(group, id_, Event.END_COPY, has_gaps=transfer.has_gaps)
    if temporary and not stop.is_set():
        wipe_job.run(node, node.group_of(temporary), temporary.id, stop)
    if whole and transfer.must_zero and not stop.is_set():
        whole = succeeds(transfer.zero_gaps, None)
    if whole and volume.record.kind is Kind.SNAPSHOT and volume.lv.parts[0].has_parity:
        # Until then the kernel would not start it again without one of its disks.
        volume.open_device()
        rebuild.await_sync(volume.vg, volume.lv.name, stop)
    if stop.is_set():
        return False
    if whole:
        _advance(group, id_, Event.FINISH_COPY, has_gaps=False)
    return True


def _reason(node: Node, volume: Volume, temporary: Volume | None, error: HeadroomError) -> str:
    """The kernel gives up a classic snapshot in the same way whether it is full or its disk has failed."""
    for each, what in ((temporary, "its temporary snapshot"), (volume, "the copy")):
        with suppress(HeadroomError):
            now = node.group_of(each).cache.reread(each.id) if each else None
            state = redundancy.examine(now.vg, now.lv) if now else None
            if now and state and not state.readable and state.missing_disks:
                return f"{what} is on {now.vg.describe(state.missing_disks)}, which went missing"
    if temporary and str(error) == OVERFLOW:
        origin = temporary.vg.volumes[temporary.lv.origin]
        cannot_fill = temporary.size_bytes >= commands.snapshot_bytes_for(origin.size_bytes)
        if cannot_fill or redundancy.examine(temporary.vg, origin).needs_refresh:
            return "a disk under its temporary snapshot failed"
    return str(error)


def _advance(group: Group, id_: str, event: Event, **changes: Unpack[writer.Changes]) -> None:
    """Unless it was deleted meanwhile."""
    with group.lock.held():
        volume = group.cache.reread(id_)
        if volume.record.state in _UNFINISHED:
            changes["copied_bytes"] = changes["flushed_bytes"] = 0
            writer.update(group, volume, event, **changes)
            group.cache.catch_up()
