"""Moving a leg's extents in pieces. The group is locked for each piece, so no call meets a move."""

import threading
import time
from collections.abc import Callable

from csi_driver.capacity.extents import Run, within, without
from csi_driver.disks.replace import outcome
from csi_driver.disks.replace.steps import Move
from csi_driver.errors import WrongState
from csi_driver.lvm.changes import commands, extent_move, repair
from csi_driver.lvm.changes import pvmove as pvmoves
from csi_driver.lvm.model import Pvmove, VolumeGroup
from csi_driver.metadata import orders, volume_tags
from csi_driver.node.group import Group
from csi_driver.volumes.wipe import unwiped

# Pieces are sized to take about so long.
PIECE_SECONDS = 2.0
FIRST_PIECE_BYTES = 64 << 20
MAX_PIECE_BYTES = 4 << 30


def cut_off(vg: VolumeGroup) -> list[Pvmove]:
    """Our own pvmoves. To whoever has the group's lock, each was left by a crash. One under a thin pool that
    has lost a disk stays until that is back, or the pool is removed."""
    return [
        pvmove
        for pvmove in vg.pvmoves
        if pvmoves.can_abort(vg, pvmove)
        if pvmove.source[0].disk in orders.leaving(vg.tags)
        or (pvmoves.has_chosen(pvmove) and len(vg.pvmoves) == 1 and orders.leaving(vg.tags))
        or within(pvmove.source, volume_tags.read_unwiped(vg.tags))
    ]


def undo(vg: VolumeGroup, pvmove: Pvmove) -> None:
    """After a reboot nothing tells whether the copy had errors, so it is finished only if that was
    decided before."""
    if pvmoves.has_chosen(pvmove):
        pvmoves.finish(vg, pvmove)
        return
    unwiped.note_runs(vg, pvmove.target, unwiped.NO_CLASS)
    pvmoves.abort(vg, pvmove)
    for lv in vg.volumes.values():
        if within(pvmove.source, lv.inner_runs):
            repair.deactivate_strays(vg, lv)
    repair.remove_placeholders(vg)


def has_remnants(vg: VolumeGroup) -> bool:
    return bool(orders.leaving(vg.tags) and not vg.pvmoves and pvmoves.remnants(vg))


def is_unfinished(vg: VolumeGroup) -> bool:
    """To whoever has the group's lock, such a piece was cut off. The placeholder is the last to go."""
    return vg.placeholder is not None


def finish_piece(group: Group) -> None:
    """With the group locked, however the piece has ended. It counts if and only if it was committed."""
    vg = group.cache.require().vg
    if extent_move.is_copying(vg) and (reported := group.cache.read(report=True)):
        vg = reported.vg
    extent_move.remove_detour(vg)
    if placeholder := vg.placeholder:
        leaving = orders.leaving(vg.tags)
        unwiped.note_runs(vg, (run for run in placeholder.runs if run.disk not in leaving), unwiped.NO_CLASS)
        commands.remove(placeholder)


class Mover:
    def __init__(self, group: Group, stop: threading.Event) -> None:
        self._group, self._stop = group, stop
        self._piece_bytes = FIRST_PIECE_BYTES
        # The RAID parts that were scrubbed because they gave errors.
        self.scrubbed: set[str] = set()

    def move_piece(self, vg: VolumeGroup, step: Move) -> Callable[[], None]:
        """Returns the pause that is to follow, with the group unlocked."""
        rate_limit = self._group.rate_limit
        most = min(self._piece_bytes, int((rate_limit.ceiling or MAX_PIECE_BYTES) * PIECE_SECONDS / 2))
        length = min(step.source[0].length, step.target[0].length, max(1, most // vg.extent_bytes))
        source, target = (runs[0]._replace(length=length) for runs in (step.source, step.target))
        if step.lv is None and (tags := outcome.spare_tags_after(vg.tags, (source,), (target,)) - vg.tags):
            commands.retag_group(vg, set(), tags)
        started = time.monotonic()
        try:
            self._move(vg, step.part.name if step.lv else None, source, target)
        finally:
            seconds = time.monotonic() - started
            if seconds > 2 * PIECE_SECONDS:
                self._piece_bytes = max(self._piece_bytes // 2, vg.extent_bytes)
            elif seconds < PIECE_SECONDS and length * vg.extent_bytes > self._piece_bytes // 2:
                self._piece_bytes = min(2 * self._piece_bytes, MAX_PIECE_BYTES)

        def pause() -> None:
            rate_limit.pay(2 * length * vg.extent_bytes, self._stop)  # It was read, and then copied.
            self._stop.wait(min(seconds, PIECE_SECONDS) / 4)  # For the calls that wait for the lock.

        return pause

    def _move(self, vg: VolumeGroup, part: str | None, source: Run, target: Run) -> None:
        try:
            extent_move.move(vg, part, source, target)
        finally:
            finish_piece(self._group)
        if without([source], self._group.cache.require().vg.disks[source.disk].free):
            raise WrongState("LVM did not move it")
