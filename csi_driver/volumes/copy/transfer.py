"""Moving a copy's bytes: those that its filesystem uses, from where the last try had come to."""

import errno
import logging
import time
from concurrent.futures import wait
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from csi_driver.classes import backend_under, zeros
from csi_driver.engine import Context, Writer
from csi_driver.errors import HeadroomError, ProgramFailed, Unavailable
from csi_driver.host import blocks, free_blocks, mapper
from csi_driver.host.free_blocks import FreeMap
from csi_driver.lvm import redundancy
from csi_driver.metadata import Kind, State, scrub_tags
from csi_driver.node import Group, Volume
from csi_driver.node.pace import Pace, Urgency
from csi_driver.volumes.copy import temporary_snapshots
from csi_driver.volumes.wipe import legs, wipe_job
from csi_driver.waiting import in_thread

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.25


class Lost(HeadroomError):
    """The copy cannot be made whole, however often it is tried."""


class Overflow(Lost):
    """Its temporary snapshot was too small."""


class Transfer:
    """One try at one copy."""

    def __init__(self, context: Context, volume: Volume) -> None:
        self._node, self._writer, self._stop = context.node, context.writer, context.stop
        self._group, self._volume, self._backend = context.group, volume, backend_under(volume.lv)
        self._free: FreeMap | None = None
        self.has_gaps = volume.record.has_gaps
        # Only the first try can know that.
        self._is_on_zeros = volume.id in zeros.made_on_zeros(self._group)
        zeros.made_on_zeros(self._group).discard(volume.id)

    @property
    def must_zero(self) -> bool:
        """Gaps may hold newer metadata of another copy of the same xfs, which has the same UUID. Its log's
        replay would take those blocks for up to date."""
        volume = self._volume
        misleads = volume.record.content == "xfs" and not self._backend.reads_zeros_where_unwritten(volume)
        if self._is_on_zeros:
            return False
        return self.has_gaps and (misleads or wipe_job.method(self._node, volume) != "none")

    def copy_from(self, source: Volume | None) -> None:
        """Read from a snapshot, which never changes, or from a temporary one. Then zero the rest if that is
        needed, which is all of a volume that has no source."""
        volume, size = self._volume, 0
        if volume.record.source:
            size = self._copy(_intact(source))
        if not self._is_on_zeros and self._backend.needs_zeroing(self._group, volume.record):
            device = self._writer.open_device(volume)
            rest = range(max(size, volume.record.flushed_bytes), device.size_bytes)
            progress = blocks.ensure_zeros(device.path, [rest], _copies_of(volume, device.path))
            self._follow(progress, device.path)

    def _copy(self, source: Volume) -> int:
        """Returns the source's size."""
        volume = self._volume
        reader, writer = self._writer.open_device(source), self._writer.open_device(volume)
        watch = _Watch(self._writer, self._node.group_of(source), source, reader)
        mapping = in_thread(lambda: free_blocks.read(reader.path, volume.record.content_on_disks))
        while not wait([mapping], WATCH_SECONDS).done:
            watch.look()
        self._free, start = mapping.result(), volume.record.flushed_bytes
        if self.has_gaps and self._free is None:  # It is no longer known where they are.
            start = 0
            self._note(0, has_gaps=False)
        self.has_gaps = self._free is not None
        size = reader.size_bytes
        if volume.record.header_bytes:  # Its source's layout may round the header up further.
            size = min(size, writer.size_bytes)
        rest = self._free.rest if self._free else lambda start, end: [range(start, end)]
        parts, watch.left_bytes = rest(start, size), sum(map(len, rest(start, size)))
        sparse = self._is_on_zeros or self._backend.reads_zeros_where_unwritten(volume)
        try:
            self._follow(blocks.copy(reader.path, writer.path, parts, sparse), writer.path, watch)
        except Lost as error:
            if source.lv.is_classic_snapshot and mapper.snapshot_fill(reader) is None:
                raise Overflow("the source changed more than its temporary snapshot could hold") from error
            raise
        self._stop.check()
        # Its wipe may have begun while this copy's group was away.
        _intact(self._node.group_of(source).cache.require().get(source.id))
        return size

    def zero_gaps(self) -> None:
        """The extents may have come from a class that does not wipe. After a restart, the copy's own
        filesystem says where the gaps are."""
        volume = self._group.cache.reread(self._volume.id)
        if volume.record.state is not State.COPIED:
            return
        device = self._writer.open_device(volume).path
        free = self._free or free_blocks.read(device, volume.record.content)
        if free is None:
            raise Unavailable(
                f"cannot tell which blocks of the {volume.record.content} were left out; the log says why"
            )
        gaps = free.free(volume.record.flushed_bytes)
        self._follow(blocks.ensure_zeros(device, gaps, _copies_of(volume, device)), device)

    def _follow(self, progress: blocks.Progress, target: Path, watch: "_Watch | None" = None) -> None:
        look = watch.look if watch else lambda: None
        disks = {self._group: self._volume.vg.disks_under(self._volume.lv)}
        if watch:
            disks[watch.group] = disks.get(watch.group, frozenset()) | watch.disks
        pace = Pace(disks, self._stop)
        noted = time.monotonic()
        try:
            with closing(progress):
                for done in progress:
                    if watch:
                        watch.left_bytes -= len(done)
                    pace.after(len(done), lambda: self._urgency(watch), look)
                    if time.monotonic() - noted > wipe_job.CHECKPOINT_SECONDS:
                        blocks.flush(target)
                        with suppress(HeadroomError):  # No copy is given up for it.
                            self._note(done.stop, self.has_gaps)
                        noted = time.monotonic()
                    look()
        except OSError as error:
            if error.errno in (errno.EIO, errno.ENOSPC, errno.ENODATA):
                raise Lost(str(error)) from error
            raise

    def _urgency(self, watch: "_Watch | None") -> Urgency:
        if watch and watch.is_pressed:
            return Urgency.NOW
        # A create is waiting for all but a snapshot.
        is_awaited = self._volume.record.kind is Kind.VOLUME or self._group.is_short_of_room
        return Urgency.URGENT if is_awaited else Urgency.AWAITED

    def _note(self, flushed_bytes: int, has_gaps: bool) -> None:
        with self._group.lock.held():
            volume = self._group.cache.reread(self._volume.id)
            self._writer.update(volume, flushed_bytes=flushed_bytes, has_gaps=has_gaps)


def _intact(source: Volume | None) -> Volume:
    if source is None or source.record.state is State.WIPING:
        raise Lost("what it was reading is gone")
    # Split off, a classic snapshot holds saved chunks and no longer the source.
    if source.record.kind is Kind.TEMPORARY and not (source.lv.is_thin or source.lv.origin):
        raise Lost("its temporary snapshot is gone")
    return source


def _copies_of(volume: Volume, device: Path) -> list[Path]:
    """The devices that together show all that a read of the volume could ever give. Until an array is in sync
    its legs differ, and only a mirror's can be read one by one. Empty if there are no such devices."""
    (state,) = redundancy.examine(volume.vg, volume.lv).parts
    is_in_sync = state.array and not state.array.syncing and not scrub_tags.is_unconfirmed(volume.lv)
    if not state.part.is_raid or (is_in_sync and not state.lost):
        return [device]
    if state.part.segment_type != "raid1" or state.lost:
        return []
    return [leg.path for leg in legs.of(volume)]


class _Watch:
    """Grows a classic snapshot ahead of the writes to its origin. Should it overflow all the same, the
    kernel fails every read of it, so a copy that ends without an error is a true one."""

    def __init__(self, writer: Writer, group: Group, source: Volume, device: mapper.Mapping) -> None:
        self.group, self._id, self._device = group, source.id, device
        self._grow = partial(temporary_snapshots.grow, writer, group, source.id)
        self._due = 0.0 if source.lv.is_classic_snapshot else float("inf")
        origin = source.vg.volumes.get(source.lv.origin, source.lv)
        self.disks = source.vg.disks_under(source.lv) | source.vg.disks_under(origin)
        # What the copy has still to read, and whether it has to hurry.
        self.left_bytes, self.is_pressed = source.size_bytes, False

    def look(self) -> None:
        if time.monotonic() < self._due:
            return
        pause = WATCH_SECONDS
        try:
            fill = mapper.snapshot_fill(self._device) or 0
            self.is_pressed = temporary_snapshots.is_pressed(self.group, self._id, fill, self.left_bytes)
            if fill > temporary_snapshots.GROW_AT_FILL and not self._grow():
                pause *= 8
        except ProgramFailed as error:
            log.warning("cannot grow the temporary snapshot %s: %s", self._id, error)
        self._due = time.monotonic() + pause
