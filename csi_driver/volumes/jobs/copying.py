"""Filling a snapshot, a clone or a restored volume from its source."""

import errno
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Unpack

from csi_driver.errors import HeadroomError, ProgramFailed
from csi_driver.host import blocks, mapper
from csi_driver.lvm import commands, redundancy
from csi_driver.lvm.activation import Incomplete
from csi_driver.volumes.backends.choosing import backend_under
from csi_driver.volumes.jobs import temporary_snapshots, wiping
from csi_driver.volumes.jobs.kinds import Activity, Task
from csi_driver.volumes.state import writing
from csi_driver.volumes.state.group import Group
from csi_driver.volumes.state.ids import Kind
from csi_driver.volumes.state.inventory import Inventory, Volume
from csi_driver.volumes.state.lookup import Gone
from csi_driver.volumes.state.states import Event, State
from csi_driver.volumes.state.store import Store

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.25
# How the `failure` tag begins after an overflow, in every version.
OVERFLOW_PREFIX = "the source changed more than"
OVERFLOW = f"{OVERFLOW_PREFIX} its temporary snapshot could hold"


class _Lost(HeadroomError):
    """The copy cannot be made whole, however often it is tried."""


def due(inventory: Inventory, activity: Activity) -> Iterator[Task]:
    for volume in inventory.where(State.COPYING, State.COPIED):
        if volume.id not in activity.running:
            yield Task(volume.id, volume.id, blocked=volume.id in activity.paused)


def run(store: Store, group: Group, id_: str, stop: threading.Event) -> bool:
    """Copy from the start, remove the temporary snapshot, and only then call the copy ready."""
    volume = group.cache.reread(id_)
    if volume.record.state not in (State.COPYING, State.COPIED):
        return True
    try:
        source = store.lookup.find(volume.record.source)
    except Gone:  # This group must not wait for that one.
        source = None
    candidates = store.group_of(source).cache.require().temporary() if source else []
    temporary = next((each for each in candidates if each.record.serves == id_), None)
    whole = volume.record.state is State.COPIED
    if not whole:
        try:
            _copy(
                store, volume, source if source and source.record.kind is Kind.SNAPSHOT else temporary, stop
            )
        except (_Lost, Incomplete) as error:
            reason = _reason(store, volume, temporary, error)
            log.error("the copy of %s to %s failed: %s", volume.record.source, id_, reason)
            # At once. After a reboot, a snapshot that missed writes while its disk was away looks valid.
            _advance(group, id_, Event.FAIL_COPY, failure=reason)
        else:
            whole = not stop.is_set()
            if temporary and whole:
                _advance(group, id_, Event.END_COPY)
    if temporary and not stop.is_set():
        wiping.run(store, store.group_of(temporary), temporary.id, stop)
    if stop.is_set():
        return False
    if whole:
        _advance(group, id_, Event.FINISH_COPY)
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
        if volume.record.state in (State.COPYING, State.COPIED):
            changes["copied_bytes"] = 0
            writing.update(group, volume, event, **changes)
            group.cache.catch_up()


def _copy(store: Store, volume: Volume, source: Volume | None, stop: threading.Event) -> None:
    """Read from a snapshot, which never changes, or from a temporary one."""
    source = _intact(source)
    reader, writer = source.open_device(), volume.open_device()
    watch = _Watch(store.group_of(source), source, reader) if source.lv.is_classic_snapshot else None
    sparse = backend_under(volume.lv).reads_zeros_where_unwritten(volume)
    noted = time.monotonic()
    try:
        with closing(blocks.copy(reader.path, writer.path, sparse)) as progress:
            for offset in progress:
                if stop.is_set():
                    return
                if time.monotonic() - noted > wiping.CHECKPOINT_SECONDS:
                    _note(store.group_of(volume), volume.id, offset)
                    noted = time.monotonic()
                if watch:
                    watch.look()
    except OSError as error:
        if watch and mapper.snapshot_fill(reader) is None:
            raise _Lost(OVERFLOW) from error
        if error.errno in (errno.EIO, errno.ENOSPC, errno.ENODATA):
            raise _Lost(str(error)) from error
        raise
    # Its wipe may have begun while this copy's group was away.
    _intact(store.group_of(source).cache.require().get(source.id))


def _intact(source: Volume | None) -> Volume:
    if source is None or source.record.state is State.WIPING:
        raise _Lost("what it was reading is gone")
    # Split off, a classic snapshot holds saved chunks and no longer the source.
    if source.record.kind is Kind.TEMPORARY and not (source.lv.is_thin or source.lv.origin):
        raise _Lost("its temporary snapshot is gone")
    return source


def _note(group: Group, id_: str, copied_bytes: int) -> None:
    """For operators, who look from another process. No copy is given up for it."""
    with suppress(HeadroomError), group.lock.held():
        writing.update(group, group.cache.reread(id_), copied_bytes=copied_bytes)


class _Watch:
    """Grows a classic snapshot ahead of the writes to its origin. Should it overflow all the same, the
    kernel fails every read of it, so a copy that ends without an error is a true one."""

    def __init__(self, group: Group, temporary: Volume, device: mapper.Mapping) -> None:
        self._group, self._id, self._device = group, temporary.id, device
        self._due = 0.0

    def look(self) -> None:
        if time.monotonic() < self._due:
            return
        pause = WATCH_SECONDS
        try:
            fill = mapper.snapshot_fill(self._device)
            if (
                fill
                and fill > temporary_snapshots.GROW_AT_FILL
                and not temporary_snapshots.grow(self._group, self._id)
            ):
                pause *= 8
        except ProgramFailed as error:
            log.warning("cannot grow the temporary snapshot %s: %s", self._id, error)
        self._due = time.monotonic() + pause
