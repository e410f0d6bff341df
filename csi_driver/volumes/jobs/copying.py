"""The job that takes a snapshot, a clone, a restored volume or a new raw one from `copying` to `ready`."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Unpack

from csi_driver.errors import HeadroomError
from csi_driver.lvm import commands, redundancy
from csi_driver.lvm.activation import Incomplete
from csi_driver.volumes.jobs import syncing, wiping
from csi_driver.volumes.jobs.kinds import Activity, Task
from csi_driver.volumes.jobs.transfer import OVERFLOW, Lost, Transfer
from csi_driver.volumes.state import writing
from csi_driver.volumes.state.group import Group
from csi_driver.volumes.state.ids import Kind
from csi_driver.volumes.state.inventory import Inventory, Volume
from csi_driver.volumes.state.lookup import Gone
from csi_driver.volumes.state.states import Event, State
from csi_driver.volumes.state.store import Store

log = logging.getLogger(__name__)

_UNFINISHED = (State.COPYING, State.COPIED)


def due(inventory: Inventory, activity: Activity) -> Iterator[Task]:
    for volume in inventory.where(*_UNFINISHED):
        if volume.id not in activity.running:
            yield Task(volume.id, volume.id, blocked=volume.id in activity.paused)


def run(store: Store, group: Group, id_: str, stop: threading.Event) -> bool:
    """Copy, remove the temporary snapshot, zero what was left out, and only then call the copy ready."""
    volume = group.cache.reread(id_)
    if volume.record.state not in _UNFINISHED:
        return True
    try:
        source = store.lookup.find(volume.record.source) if volume.record.source else None
    except Gone:  # This group must not wait for that one.
        source = None
    candidates = store.group_of(source).cache.require().temporary() if source else []
    temporary = next((each for each in candidates if each.record.serves == id_), None)
    origin = source if source and source.record.kind is Kind.SNAPSHOT else temporary
    transfer = Transfer(store, volume, stop)

    def succeeds(work: Callable[[], None], reads: Volume | None) -> bool:
        try:
            work()
        except (Lost, Incomplete) as error:
            reason = _reason(store, volume, reads, error)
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
        wiping.run(store, store.group_of(temporary), temporary.id, stop)
    if whole and transfer.must_zero and not stop.is_set():
        whole = succeeds(transfer.zero_gaps, None)
    if whole and volume.record.kind is Kind.SNAPSHOT and volume.lv.parts[0].has_parity:
        # Until then the kernel would not start it again without one of its disks.
        volume.open_device()
        syncing.await_sync(volume.vg, volume.lv.name, stop)
    if stop.is_set():
        return False
    if whole:
        _advance(group, id_, Event.FINISH_COPY, has_gaps=False)
    return True


def _reason(store: Store, volume: Volume, temporary: Volume | None, error: HeadroomError) -> str:
    """The kernel gives up a classic snapshot in the same way whether it is full or its disk has failed."""
    for each, what in ((temporary, "its temporary snapshot"), (volume, "the copy")):
        with suppress(HeadroomError):
            now = store.group_of(each).cache.reread(each.id) if each else None
            state = redundancy.examine(now.vg, now.lv) if now else None
            if now and state and not state.readable and state.missing_disks:
                return f"{what} is on {now.vg.describe(state.missing_disks)}, which went missing"
    if temporary and str(error) == OVERFLOW:
        origin = temporary.vg.volumes[temporary.lv.origin]
        cannot_fill = temporary.size_bytes >= commands.snapshot_bytes_for(origin.size_bytes)
        if cannot_fill or redundancy.examine(temporary.vg, origin).needs_refresh:
            return "a disk under its temporary snapshot failed"
    return str(error)


def _advance(group: Group, id_: str, event: Event, **changes: Unpack[writing.Changes]) -> None:
    """Unless it was deleted meanwhile."""
    with group.lock.held():
        volume = group.cache.reread(id_)
        if volume.record.state in _UNFINISHED:
            changes["copied_bytes"] = changes["flushed_bytes"] = 0
            writing.update(group, volume, event, **changes)
            group.cache.catch_up()
