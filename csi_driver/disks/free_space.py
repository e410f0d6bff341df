"""Reading free extents to learn that they are zeros, so that a mirror on them needs no first sync.

Those that are ours to zero are written only if they hold something. See `node/zeros.py` for which they are.
"""

from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from csi_driver.capacity import Run, within, without
from csi_driver.classes import zeros
from csi_driver.engine import Context, Job
from csi_driver.host import blocks
from csi_driver.node import Group, Inventory, Pending
from csi_driver.node.pace import Pace, Urgency

# So much is learned at a time.
PIECE_BYTES = 256 << 20


@dataclass(frozen=True)
class ReadFreeSpace(Job):
    """Each disk has a job of its own. It comes after all other work in the group."""

    disk: str

    kind = "reading"

    def run(self, context: Context) -> None:
        group, pace = context.group, Pace({context.group: {self.disk}}, context.stop)
        while (inventory := group.cache.read()) and (piece := _next(group, inventory, self.disk)):
            if not context.node.jobs.running().isdisjoint(inventory.volumes):
                raise Pending("wipes and copies come first")
            group.zeros.begin_reading(inventory.vg, piece)
            self._learn(context, piece, pace)

    def _learn(self, context: Context, piece: Run, pace: Pace) -> None:
        group, found = context.group, list[Run]()
        with group.lock.held():
            vg = group.cache.require().vg
        step = max(1, blocks.ZERO_CHUNK_BYTES // vg.extent_bytes)
        for run in within([piece], vg.disks[self.disk].free if self.disk in vg.disks else ()):
            for start in range(run.start, run.end, step):
                chunk = Run(self.disk, start, min(step, run.end - start))
                used = zeros.used_extents(vg, chunk)
                try:
                    zeroed = context.writer.zero_free(group.name, used) if used else ()
                except OSError:  # The next try goes on after this piece.
                    group.zeros.end_reading(vg, piece, ())
                    raise
                found += without([chunk], without(used, zeroed))
                pace.after(chunk.length * vg.extent_bytes, lambda: Urgency.CHORE)
        if found:  # The zeros may have been read from the disk's cache.
            blocks.flush(Path(vg.disks[self.disk].path))
        group.zeros.end_reading(vg, piece, found)


def due(group: Group, inventory: Inventory) -> Iterator[Job]:
    for uuid, disk in inventory.vg.disks.items():
        if _next(group, inventory, uuid):
            yield ReadFreeSpace(f"the free space on {disk.name}", uuid)


def _next(group: Group, inventory: Inventory, disk: str) -> Run | None:
    """In the order in which volumes take them: the smallest free run first, and from its start."""
    vg = inventory.vg
    if vg.missing_disks or inventory.tags.orders or not vg.writable or disk not in vg.disks:
        return None
    free = vg.disks[disk].free
    unread = (run for run in group.zeros.to_read(vg) if run.disk == disk)
    run = min(
        unread, key=lambda run: (free[bisect(free, (disk, run.start + 1)) - 1].length, run), default=None
    )
    return run and run._replace(length=min(run.length, max(1, PIECE_BYTES // vg.extent_bytes)))
