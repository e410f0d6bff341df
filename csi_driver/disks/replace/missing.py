"""The steps that give up what is on missing disks, and then those disks."""

import logging
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, replace

from csi_driver.capacity import Leg
from csi_driver.disks.holders import runs_of
from csi_driver.disks.replace import arrays
from csi_driver.disks.replace.step import (
    DiskStep,
    all_holders,
    being_copied,
    holder_of,
    is_in_pvmove,
    list_what_is_freed,
    name_of,
    record_former,
    title_of,
    waits_for_none,
)
from csi_driver.engine import Context, Situation
from csi_driver.errors import ProgramFailed, WrongState
from csi_driver.lvm import LogicalVolume, Part, redundancy, usage
from csi_driver.metadata import Action
from csi_driver.node import Inventory, Pending
from csi_driver.volumes.wipe.wipe_job import WipeVolume

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Removal(DiskStep):
    lv: LogicalVolume

    def concerns(self, disks: Set[str]) -> bool:
        return any(run.disk in disks for run in runs_of(self.lv))


class AwaitRemoval(_Removal):
    """A deleted volume or a temporary snapshot, which its own job removes."""

    action = "wait"

    def ready(self, now: Situation) -> bool:
        return False

    def describe(self, inventory: Inventory) -> str:
        return f"wait until {title_of(inventory, self.lv)} has been wiped"

    def lines(self, inventory: Inventory) -> Iterator[tuple[str, LogicalVolume | None]]:
        yield self.describe(inventory), self.lv

    def bytes_left(self, inventory: Inventory) -> int:
        return WipeVolume(name_of(inventory, self.lv)).bytes_left(inventory)

    def run(self, context: Context) -> None:
        raise Pending("its own job removes it")


@dataclass(frozen=True)
class Discard(_Removal):
    """Remove what cannot be wiped, as part of it is on a missing disk. Its other extents are wiped after."""

    # The thin volumes or classic snapshots that go with it.
    dependents: tuple[LogicalVolume, ...]
    # False if its user had deleted it.
    lost: bool

    action = "remove"

    def ready(self, now: Situation) -> bool:
        is_moving = not self.lv.is_thin_pool and is_in_pvmove(now.inventory.vg, self.lv)
        return self.lv.name not in being_copied(now.inventory) and not is_moving

    def describe(self, inventory: Inventory) -> str:
        return f"remove {title_of(inventory, self.lv)}"

    def lines(self, inventory: Inventory) -> Iterator[tuple[str, LogicalVolume | None]]:
        why = "has no copy left" if self.lost else "was deleted"
        return ((f"REMOVE {title_of(inventory, lv)}, which {why}", lv) for lv in (*self.dependents, self.lv))

    def run(self, context: Context) -> None:
        holder, going = holder_of(context, self.lv), (self.lv, *self.dependents)
        if not context.node.being_read().isdisjoint(volume.id for volume in holder.volumes):
            raise Pending("a copy reads it")
        if usage.in_use([lv for lv in going if not lv.is_thin_pool]):
            title = title_of(context.inventory, self.lv)
            raise (WrongState if self.lost else Pending)(f"{title} is in use. Stop its users")
        list_what_is_freed(context, holder, (run for lv in going for run in runs_of(lv)))
        why = "which has no copy left" if self.lost else "which cannot be wiped as a whole"
        log.warning("removing %s, %s", ", ".join([holder.name, *(lv.name for lv in self.dependents)]), why)
        context.writer.remove_lost(context.vg, self.lv, bool(self.dependents))


class _ForAllMissing(DiskStep):
    """LVM does it for all missing disks at once."""

    def ready(self, now: Situation) -> bool:
        vg, is_copying = now.inventory.vg, being_copied(now.inventory)
        return not is_copying and not vg.pvmoves and waits_for_none(now, set(vg.missing_disks))


@dataclass(frozen=True)
class DropMissingLegs(_ForAllMissing):
    """Make every leg that touches a missing disk vacant, which frees what it has on other disks."""

    # By `PART/NUMBER`, those freed extents.
    freed: Mapping[str, Leg]

    action = "vacate"

    def concerns(self, disks: Set[str]) -> bool:
        return True

    def describe(self, inventory: Inventory) -> str:
        return "give up the legs that are still on missing disks"

    def run(self, context: Context) -> None:
        vg, tags, writer, cache = context.vg, context.inventory.tags, context.writer, context.group.cache
        missing = set(vg.missing_disks)
        at_stake = [(each, part) for each in all_holders(context) for part in _arrays_on(each.lv, missing)]
        for holder, part in at_stake:
            if not arrays.started(writer, vg, holder.lv, part.name, refreshing=True).readable:
                title = title_of(context.inventory, holder.lv)
                raise WrongState(f"{title} has too few legs in sync to give one up")
            freed = (run for leg in part.legs if redundancy.is_missing(leg, missing) for run in leg)
            list_what_is_freed(replace(context, planned_from=cache.require()), holder, freed)
        if any(order.action is not Action.FORGET for order in tags.leaving.values()):
            reuse = {run: leg for leg, runs in self.freed.items() for run in runs}
            writer.update_group(vg, replace(tags, reuse={**tags.reuse, **reuse}))
        writer.remove_partial_spare(vg)
        now = cache.read(fresh=True)
        if not now or set(now.vg.missing_disks) != missing or any(now.vg.disks[d].is_here for d in missing):
            raise Pending("a disk has come or gone")
        log.info("giving up the legs on %s of group %s", vg.describe(missing), vg.name)
        try:
            writer.drop_missing_legs(vg)
        except ProgramFailed:
            if any(_arrays_on(lv, missing) for lv in cache.require().vg.volumes.values()):
                raise
        record_former(context.group)


def _arrays_on(lv: LogicalVolume, disks: Set[str]) -> list[Part]:
    return [part for part in lv.parts if part.is_raid and part.disks & disks]


@dataclass(frozen=True)
class RemoveMissingDisks(_ForAllMissing):
    """Take the missing disks, which hold nothing any more, out of the group."""

    disks: tuple[str, ...]

    action = "give-up"

    def describe(self, inventory: Inventory) -> str:
        return f"give up {inventory.vg.describe(self.disks)}, which cannot be wiped"

    def run(self, context: Context) -> None:
        log.info("giving up %s of group %s", context.vg.describe(self.disks), context.vg.name)
        context.writer.remove_missing_disks(context.vg)
        record_former(context.group)
