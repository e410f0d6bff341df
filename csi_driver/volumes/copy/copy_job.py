"""The job that takes a snapshot, a clone, a restored volume or a new raw one from `copying` to `ready`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Unpack

from csi_driver.engine import Changes, Context, Job
from csi_driver.errors import HeadroomError, WrongState
from csi_driver.host import targets
from csi_driver.lvm import redundancy
from csi_driver.lvm.model import snapshot_bytes_for
from csi_driver.lvm.usage import Incomplete
from csi_driver.metadata import Event, Kind, State
from csi_driver.node import Gone, Inventory, Node, Volume
from csi_driver.volumes.copy.temporary_snapshots import CleanUp
from csi_driver.volumes.copy.transfer import Lost, Overflow, Transfer
from csi_driver.waiting import Stop

log = logging.getLogger(__name__)

_UNFINISHED = (State.COPYING, State.COPIED)
LOOK_SECONDS = 0.25


class Copy(Job):
    """Copy, remove the temporary snapshot, zero what was left out, and only then call the copy ready."""

    kind = "copy"

    def bytes_left(self, inventory: Inventory) -> int:
        record, lv, _ = inventory.volumes[self.id]
        return lv.size_bytes - record.flushed_bytes if record.state is State.COPYING else 0

    def run(self, context: Context) -> None:
        node, volume = context.node, context.group.cache.reread(self.id)
        if volume.record.state not in _UNFINISHED:
            return
        try:
            source = node.lookup.find(volume.record.source) if volume.record.source else None
        except Gone:  # This group must not wait for that one.
            source = None
        candidates = node.group_of(source).cache.require().temporary() if source else []
        temporary = next((each for each in candidates if each.record.serves == self.id), None)
        origin = source if source and source.record.kind is Kind.SNAPSHOT else temporary
        transfer = Transfer(context, volume)

        def succeeds(work: Callable[[], None], reads: Volume | None) -> bool:
            try:
                work()
            except (Lost, Incomplete) as error:
                cause = _cause(node, volume, reads, error)
                log.error("the copy of %s to %s failed: %s", volume.record.source, self.id, cause)
                # At once. After a reboot, a snapshot that missed writes while its disk was away looks valid.
                overflowed = isinstance(cause, Overflow)
                self._advance(context, Event.FAIL_COPY, failure=str(cause), overflowed=overflowed)
                return False
            context.stop.check()
            return True

        whole = volume.record.state is State.COPIED
        if not whole:
            whole = succeeds(lambda: transfer.copy_from(origin), temporary)
            if whole and (temporary or transfer.must_zero):
                self._advance(context, Event.END_COPY, has_gaps=transfer.has_gaps)
        context.stop.check()
        if temporary:
            CleanUp(temporary.id, self.id).run(replace(context, group=node.group_of(temporary)))
        if not whole or (transfer.must_zero and not succeeds(transfer.zero_gaps, None)):
            return
        if volume.record.kind is Kind.SNAPSHOT and volume.lv.parts[0].has_parity:
            # Until then the kernel would not start it again without one of its disks.
            _await_first_sync(context.writer.open_device(volume).name, context.stop)
        context.stop.check()
        self._advance(context, Event.FINISH_COPY)

    def _advance(self, context: Context, event: Event, **changes: Unpack[Changes]) -> None:
        """Unless it was deleted meanwhile."""
        with context.group.lock.held():
            volume = context.group.cache.reread(self.id)
            if volume.record.state in _UNFINISHED:
                reset = Changes(flushed_bytes=0, has_gaps=False)
                context.writer.update(volume, event, **reset | changes)


def due(inventory: Inventory) -> Iterator[Job]:
    yield from (Copy(volume.id) for volume in inventory.where(*_UNFINISHED))
    yield from (CleanUp(volume.id, volume.record.serves) for volume in inventory.temporary())


def _await_first_sync(device: str, stop: Stop) -> None:
    while (array := targets.raid(device)) is None or array.syncing:
        if array is None or array.dropped:
            raise WrongState("it has lost a leg before its first sync has ended")
        stop.sleep(LOOK_SECONDS)


def _cause(node: Node, volume: Volume, temporary: Volume | None, error: HeadroomError) -> HeadroomError:
    """The kernel gives up a classic snapshot in the same way whether it is full or its disk has failed."""
    for each, what in ((temporary, "its temporary snapshot"), (volume, "the copy")):
        with suppress(HeadroomError):
            now = node.group_of(each).cache.reread(each.id) if each else None
            state = redundancy.examine(now.vg, now.lv) if now else None
            if now and state and not state.readable and state.missing_disks:
                return Lost(f"{what} is on {now.vg.describe(state.missing_disks)}, which went missing")
    if temporary and isinstance(error, Overflow):
        origin = temporary.vg.volumes[temporary.lv.origin]
        cannot_fill = temporary.size_bytes >= snapshot_bytes_for(origin.size_bytes)
        if cannot_fill or redundancy.examine(temporary.vg, origin).needs_refresh:
            return Lost("a disk under its temporary snapshot failed")
    return error
