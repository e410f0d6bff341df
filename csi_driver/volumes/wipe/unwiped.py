"""Extents that are free in LVM and still hold a tenant's data.

Three things have to be removed before they can be wiped:

- a temporary snapshot in a group that lacks a disk, which blocks its source and cannot be split off;
- a RAID array that the kernel no longer starts;
- a volume with a cache, since a write through the cache does not reach all its copies of a block.

A move or a rebuild leaves such extents too.

All are first listed in the group's tags. Once the group is whole, and before anything else is allocated, a
new temporary volume takes those extents and is wiped like any other.
"""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from csi_driver.capacity import Run, merged, without
from csi_driver.engine import Context, Step
from csi_driver.node import Inventory, Volume

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReserveUnwiped(Step):
    """Extents that are no longer free, or whose disk has left, need nothing."""

    # With the class that had them.
    listed: Mapping[Run, str]

    repeats = True  # A later step of the round may list more.

    def describe(self, inventory: Inventory) -> str:
        return f"reserve the unwiped extents of group {inventory.vg.name}"

    def run(self, context: Context) -> None:
        for class_name in sorted(set(self.listed.values())):
            vg = context.group.cache.require().vg
            free = [run for disk in vg.disks.values() for run in disk.free]
            others = without(free, [run for run, name in self.listed.items() if name == class_name])
            if runs := merged(without(free, others)):
                id_ = context.writer.reserve(vg, runs, class_name)
                log.info("%s takes extents that were left unwiped", id_)
        tags = context.inventory.tags
        left = {run: name for run, name in tags.unwiped.items() if run not in self.listed}
        context.writer.update_group(context.vg, replace(tags, unwiped=left))
        context.node.jobs.announce()


@dataclass(frozen=True)
class ListOnGroup(Step):
    """In format 1, a volume may have such a list in its own tags."""

    volume: Volume

    def describe(self, inventory: Inventory) -> str:
        return f"move the list of unwiped extents from {self.volume.id} to its group"

    def run(self, context: Context) -> None:
        context.writer.move_unwiped_to_group(self.volume.lv)


def due(inventory: Inventory) -> Iterator[Step]:
    yield from map(ListOnGroup, inventory.listing_unwiped)
    if inventory.unreserved:
        yield ReserveUnwiped(inventory.unreserved)
