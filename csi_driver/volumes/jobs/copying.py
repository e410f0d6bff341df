"""Filling a snapshot, a clone or a restored volume from its source."""

import errno
import logging
import threading
import time
from contextlib import closing, suppress

from csi_driver.capacity.hints import Hints
from csi_driver.errors import Exhausted, HeadroomError, NotFound, ProgramFailed, Unavailable, WrongState
from csi_driver.host import blocks, mapper
from csi_driver.lvm import commands, freezing, redundancy
from csi_driver.lvm.activation import Incomplete
from csi_driver.volumes.state import ids
from csi_driver.volumes.jobs import temporary_snapshots
from csi_driver.volumes.backends import sectors
from csi_driver.volumes.backends import space
from csi_driver.volumes.jobs import wiping
from csi_driver.volumes.provision.building import allocate, enlarge
from csi_driver.volumes.state.group import Group
from csi_driver.volumes.state.ids import Kind
from csi_driver.volumes.state.inventory import Inventory, Volume
from csi_driver.volumes.state.records import Record, State
from csi_driver.volumes.reconcile.changes import settled
from csi_driver.volumes.state.store import Gone, Store
from csi_driver.volumes.state.locks import Pending

log = logging.getLogger(__name__)

MAX_COPIES_PER_GROUP = 16
WATCH_SECONDS = 0.25
OVERFLOW = "the source changed more than its working space could hold"


class _Lost(HeadroomError):
    """The copy cannot be made whole, however often it is tried."""


def failure_of(volume: Volume) -> HeadroomError:
    message = f"the copy of {volume.record.source} failed: {volume.record.failure}"
    if volume.record.kind is Kind.SNAPSHOT:
        # Kubernetes' snapshotter takes the other two for work in progress, and would never delete it.
        return WrongState(f"{message}. Delete snapshot {volume.id}, and take a new one")
    return Exhausted(message) if volume.record.failure == OVERFLOW else Unavailable(message)


def allocate_copy(
    group: Group, inventory: Inventory, record: Record, size_bytes: int, source: Volume
) -> Volume:
    """With the group locked: make the volume that `begin` is to fill. In the source's own thin pool
    that is a thin snapshot, and is ready at once."""
    capacity = space.for_volume(group, inventory, record.class_name, size_bytes, Hints.parse(record.hints))
    if not (source.lv.is_thin and source.vg.name == group.name and source.record.layout == record.layout):
        if len(inventory.where(State.COPYING)) >= MAX_COPIES_PER_GROUP:
            raise Pending(f"{MAX_COPIES_PER_GROUP} copies into group {group.name} are running")
        volume = allocate(group, inventory.vg, capacity, record, size_bytes)
        if record.kind is Kind.VOLUME:
            sectors.refuse_copy(source, volume)
        return volume
    source = _current(inventory, record, size_bytes)
    with freezing.suspendable(source.lv):
        commands.snapshot_thin(source.lv, ids.lv_name_of(record.id), record.tags())
    volume = group.cache.reread(record.id)
    if volume.size_bytes < size_bytes:
        volume = enlarge(group, capacity, volume, size_bytes)
    return group.update(volume, state=State.READY, **_inherited(record, source))


def begin(store: Store, volume: Volume) -> Volume:
    """Fix the moment that the volume is to hold, and leave the copying to the background."""
    if volume.record.state is State.READY:
        return volume
    source = store.lookup.find(volume.record.source)
    if source is None:
        raise NotFound(f"{volume.record.source} is no longer on this node")
    # Staging writes a volume's tags under this lock too, so they match the contents that are fixed.
    with store.group_of(source).lock.held():
        inventory = settled(store, store.group_of(source)) or store.group_of(source).cache.require()
        source = _current(inventory, volume.record, volume.size_bytes)
        if source.record.kind is Kind.VOLUME:
            temporary_snapshots.create(store, inventory, source, serves=volume.id)
    try:
        store.group_of(source).cache.require()
        changes = _inherited(volume.record, source)
        return store.group_of(volume).update(volume, state=State.COPYING, **changes)
    finally:
        store.jobs.announce()


def _current(inventory: Inventory, record: Record, size_bytes: int) -> Volume:
    source = inventory.get(record.source)
    if source is None or source.record.state is State.WIPING:
        raise NotFound(f"{record.source} is no longer on this node")
    if source.size_bytes > size_bytes:
        raise Unavailable(f"{source.id} grew while its copy was being prepared")
    return source


def _inherited(record: Record, source: Volume) -> dict[str, object]:
    contents: dict[str, object] = {
        "content": source.record.content,
        "filled_bytes": source.record.filled_bytes,
    }
    if record.kind is Kind.SNAPSHOT:
        return contents | {"taken_ns": time.time_ns(), "requested_bytes": source.record.requested_bytes}
    return contents | {"twin": True}


def finish(store: Store, group: Group, id_: str, stop: threading.Event) -> bool:
    """The job: copy from the start, give the working space back, and only then call the copy ready."""
    volume = group.cache.reread(id_)
    if volume.record.state not in (State.COPYING, State.COPIED):
        return True
    try:
        source = store.lookup.find(volume.record.source)
    except Gone:  # This group must not wait for that one.
        source = None
    scratches = store.group_of(source).cache.require().temporary() if source else []
    frozen = next((each for each in scratches if each.record.serves == id_), None)
    whole = volume.record.state is State.COPIED
    if not whole:
        try:
            _copy(store, volume, source if source and source.record.kind is Kind.SNAPSHOT else frozen, stop)
        except (_Lost, Incomplete) as error:
            reason = _reason(store, volume, frozen, error)
            log.error("the copy of %s to %s failed: %s", volume.record.source, id_, reason)
            # At once. After a reboot, a snapshot that missed writes while its disk was away looks valid.
            _advance(group, id_, state=State.FAILED, failure=reason)
        else:
            whole = not stop.is_set()
            if frozen and whole:
                _advance(group, id_, state=State.COPIED)
    if frozen and not stop.is_set():
        wiping.wipe(store, store.group_of(frozen), frozen.id, stop)
    if stop.is_set():
        return False
    if whole:
        _advance(group, id_, state=State.READY)
    return True


def _reason(store: Store, volume: Volume, frozen: Volume | None, error: HeadroomError) -> str:
    """The kernel gives up a classic snapshot in the same way whether it is full or its disk has failed."""
    for each, what in ((frozen, "its temporary snapshot"), (volume, "the copy")):
        with suppress(HeadroomError):
            now = store.group_of(each).cache.reread(each.id) if each else None
            state = redundancy.examine(now.vg, now.lv) if now else None
            if now and state and not state.readable and state.missing_disks:
                return f"{what} is on {now.vg.describe(state.missing_disks)}, which went missing"
    if frozen and str(error) == OVERFLOW:
        origin = frozen.vg.volumes[frozen.lv.origin]
        cannot_fill = frozen.size_bytes >= commands.snapshot_bytes_for(origin.size_bytes)
        if cannot_fill or redundancy.examine(frozen.vg, origin).needs_refresh:
            return "a disk under its temporary snapshot failed"
    return str(error)


def _advance(group: Group, id_: str, **changes: object) -> None:
    with group.lock.held():
        volume = group.cache.reread(id_)
        if volume.record.state in (State.COPYING, State.COPIED):
            group.update(volume, copied_bytes=0, **changes)
            group.cache.require()


def _copy(store: Store, volume: Volume, source: Volume | None, stop: threading.Event) -> None:
    """Read from a snapshot, which never changes, or from a scratch volume."""
    source = _intact(source)
    reader, writer = source.open_device(), volume.open_device()
    watch = _Watch(store.group_of(source), source, reader) if source.lv.is_classic_snapshot else None
    sparse = volume.lv.is_thin and volume.vg.volumes[volume.lv.pool].zeroes_new_blocks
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
        raise _Lost("its working space is gone")
    return source


def _note(group: Group, id_: str, copied_bytes: int) -> None:
    """For operators, who look from another process. No copy is given up for it."""
    with suppress(HeadroomError), group.lock.held():
        group.update(group.cache.reread(id_), copied_bytes=copied_bytes)


class _Watch:
    """Grows a classic snapshot ahead of the writes to its origin. Should it overflow all the same, the
    kernel fails every read of it, so a copy that ends without an error is a true one."""

    def __init__(self, group: Group, frozen: Volume, device: mapper.Mapping) -> None:
        self._group, self._id, self._device = group, frozen.id, device
        self._due = 0.0

    def look(self) -> None:
        if time.monotonic() < self._due:
            return
        pause = WATCH_SECONDS
        try:
            fill = mapper.snapshot_fill(self._device)
            if fill and fill > temporary_snapshots.GROW_AT_FILL and not temporary_snapshots.grow(self._group, self._id):
                pause *= 8
        except ProgramFailed as error:
            log.warning("cannot grow the working space %s: %s", self._id, error)
        self._due = time.monotonic() + pause
