"""The step that moves a leg in pieces. The group is locked for each piece, so no call meets a move."""

import logging
import time
from dataclasses import dataclass, replace
from functools import partial

from csi_driver.capacity import Leg, within, without
from csi_driver.disks import leg_check
from csi_driver.disks.replace import arrays, recovery
from csi_driver.disks.replace.step import (
    FOR_A_DYING_DISK,
    LegStep,
    holder_of,
    list_what_is_freed,
)
from csi_driver.engine import Context, Rest, Situation
from csi_driver.errors import HeadroomError, WrongState
from csi_driver.lvm import LogicalVolume
from csi_driver.lvm.usage import SourceUnreadable
from csi_driver.metadata import GroupTags
from csi_driver.metadata.scrub_tags import CHECK
from csi_driver.node import Pending
from csi_driver.node.pace import Pace, Urgency

log = logging.getLogger(__name__)

# Pieces are sized to take about so long.
PIECE_SECONDS = 2.0
FIRST_PIECE_BYTES = 64 << 20
MAX_PIECE_BYTES = 4 << 30


class Pieces:
    """What a group's moves have learned of its disks."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.size_bytes = FIRST_PIECE_BYTES
        # The RAID parts that were scrubbed because they gave errors.
        self.scrubbed: set[str] = set()

    def adjust(self, moved_bytes: int, seconds: float, least_bytes: int) -> None:
        if seconds > 2 * PIECE_SECONDS:
            self.size_bytes = max(self.size_bytes // 2, least_bytes)
        elif seconds < PIECE_SECONDS and moved_bytes > self.size_bytes // 2:
            self.size_bytes = min(2 * self.size_bytes, MAX_PIECE_BYTES)


@dataclass(frozen=True)
class Move(LegStep):
    """Copy extents of one leg. The volume keeps all its legs meanwhile."""

    source: Leg

    action = "move"

    def ready(self, now: Situation) -> bool:
        return self.can_start(now.inventory, needs_whole_group=True)

    def run(self, context: Context) -> Rest:
        vg, writer, part, pieces = context.vg, context.writer, self.part, context.group.kept(Pieces)
        name = holder_of(context, self.lv).name if self.lv else part.name
        if recovery.has_remnants(vg):
            raise Pending("a pvmove is being cleared up")
        if vg.placeholder:
            writer.end_move(vg)
            return None
        try:
            if self.lv:
                arrays.started(writer, vg, self.lv, part.name, refreshing=True)
            else:
                writer.remove_error_devices(vg)
            list_what_is_freed(context)
            return self._move_piece(context, pieces)
        except SourceUnreadable as error:
            if self.lv and part.is_raid and part.name not in pieces.scrubbed:
                pieces.scrubbed.add(part.name)
                log.warning("%s, so %s is scrubbed, which rewrites bad sectors from other legs", error, name)
                return partial(self._scrub, context, self.lv)
            raise WrongState(f"cannot move {name}: {error}. {FOR_A_DYING_DISK}") from error
        except HeadroomError as error:
            raise WrongState(f"cannot move {name}: {error}") from error

    def _move_piece(self, context: Context, pieces: Pieces) -> Rest:
        """Returns the pause that is to follow."""
        vg, limit = context.vg, context.group.rate_limit
        most = min(pieces.size_bytes, int((limit.ceiling or MAX_PIECE_BYTES) * PIECE_SECONDS / 2))
        length = min(self.source[0].length, self.target[0].length, max(1, most // vg.extent_bytes))
        source, target = (runs[0]._replace(length=length) for runs in (self.source, self.target))
        if self.lv is None:
            context.writer.update_group(vg, with_spare_moved(context.inventory.tags, (source,), (target,)))
        pace = Pace({context.group: {source.disk, target.disk}}, context.stop)
        started, size = time.monotonic(), length * vg.extent_bytes
        try:
            context.writer.move(vg, self.part.name if self.lv else None, source, target)
        finally:
            pieces.adjust(size, seconds := time.monotonic() - started, vg.extent_bytes)
        if without([source], context.group.cache.require().vg.disks[source.disk].free):
            raise WrongState("LVM did not move it")

        def pause() -> None:
            pace.after(2 * size, lambda: Urgency.URGENT)  # It was read, and then copied.
            context.stop.sleep(min(seconds, PIECE_SECONDS) / 4)  # For the calls that wait for the lock.

        return pause

    def _scrub(self, context: Context, lv: LogicalVolume) -> None:
        try:
            with leg_check.passes(context, lv.name, Urgency.NOW) as make_pass:
                make_pass(self.part.name, CHECK)
        except leg_check.CutOff:
            log.warning("the scrub of %s did not reach its end", self.part.name)


def with_spare_moved(tags: GroupTags, source: Leg, target: Leg) -> GroupTags:
    """A spare that is moved stays in the share that it was made from."""
    owner = min((pool for run, pool in tags.spare.items() if within(source, [run])), default=None)
    return replace(tags, spare={**tags.spare, **dict.fromkeys(target, owner)}) if owner else tags
