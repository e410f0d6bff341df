"""Clearing up after a move or a rebuild in which LVM or the driver was cut off."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

from csi_driver.capacity import within
from csi_driver.classes.thin import own_pools
from csi_driver.disks.holders import array_of_remnant
from csi_driver.disks.replace import arrays
from csi_driver.engine import Context, Job, Step
from csi_driver.lvm import LogicalVolume, Part, Pvmove, VolumeGroup
from csi_driver.metadata import group_tags, orders
from csi_driver.node import Attempt, Inventory

log = logging.getLogger(__name__)

MAX_PAUSE_SECONDS = 30.0


@dataclass(frozen=True)
class EndPvmove(Step):
    pvmove: Pvmove

    def describe(self, inventory: Inventory) -> str:
        return f"undo {inventory.vg.name}/{self.pvmove.name}"

    def attempt(self, inventory: Inventory) -> Attempt:
        return Attempt(self.describe(inventory), (self.pvmove, inventory.vg.missing_disks), MAX_PAUSE_SECONDS)

    def run(self, context: Context) -> None:
        log.info("undoing a move in group %s that was cut off", context.vg.name)
        context.writer.end_pvmove(context.vg, self.pvmove)


class RemoveRemnants(Step):
    def describe(self, inventory: Inventory) -> str:
        return f"clear up after a pvmove in group {inventory.vg.name}"

    def attempt(self, inventory: Inventory) -> Attempt:
        return Attempt(self.describe(inventory), inventory.vg.sequence)

    def run(self, context: Context) -> None:
        context.writer.remove_pvmove_remnants(context.vg)


class EndMove(Step):
    """To whoever has the group's lock, a placeholder was left by a piece that was cut off."""

    def describe(self, inventory: Inventory) -> str:
        return f"finish a move in group {inventory.vg.name}"

    def attempt(self, inventory: Inventory) -> Attempt:
        return Attempt(self.describe(inventory), inventory.vg.missing_disks, MAX_PAUSE_SECONDS)

    def run(self, context: Context) -> None:
        log.info("clearing up after a move in group %s that was cut off", context.vg.name)
        context.writer.end_move(context.vg)


def due(vg: VolumeGroup) -> Iterator[Step]:
    yield from map(EndPvmove, cut_off_pvmoves(vg))
    if has_remnants(vg):
        yield RemoveRemnants()
    if vg.placeholder:
        yield EndMove()


def cut_off_pvmoves(vg: VolumeGroup) -> list[Pvmove]:
    """Those that version 0.2 has left. One under a thin pool that has lost a disk stays until that is back,
    or the pool is removed."""
    tags = group_tags.of(vg)
    return [
        pvmove
        for pvmove in vg.pvmoves
        if _can_abort(vg, pvmove)
        if pvmove.source[0].disk in tags.leaving
        or (pvmove.has_chosen and len(vg.pvmoves) == 1 and tags.leaving)
        or within(pvmove.source, tags.unwiped)
    ]


def _can_abort(vg: VolumeGroup, pvmove: Pvmove) -> bool:
    """LVM reloads no part of a thin pool that has a hole, and would be left halfway."""
    return not any(
        not part.is_raid and not part.disks.isdisjoint(vg.missing_disks)
        for lv in vg.volumes.values()
        if lv.is_thin_pool and within(pvmove.source, lv.inner_runs)
        for part in lv.parts
    )


def has_remnants(vg: VolumeGroup) -> bool:
    return bool(group_tags.of(vg).leaving and not vg.pvmoves and vg.pvmove_remnants)


class CompleteRepair(Job):
    """Make the second commit of an `lvconvert --repair`. Without it, the new leg would be rebuilt at every
    activation, and could never stand in for the others."""

    kind = "end"

    def run(self, context: Context) -> None:
        with context.group.lock.held():
            inventory = context.inventory
            if found := cut_off_repair(inventory):
                lv, part = found
                log.info("completing the repair of %s/%s, which was cut off", lv.group, part.name)
                arrays.started(context.writer, inventory.vg, lv, part.name, refreshing=True)
                context.writer.complete_rebuild(inventory.vg, part)


def cut_off_repair(inventory: Inventory) -> tuple[LogicalVolume, Part] | None:
    """LVM takes metadata as text only for a group that has all its disks."""
    vg = inventory.vg
    cut_off = [(lv, part) for lv in vg.volumes.values() for part in lv.parts if part.misnamed]
    if not cut_off or not vg.writable or vg.missing_disks:
        return None
    ours = {vg.holder_of(volume.lv).name for volume in inventory.volumes.values()}
    named = {key for order in group_tags.of(vg).orders.values() for key in order.move}
    waiting = {array_of_remnant(lv) or (lv.is_classic_snapshot and lv.origin) for lv in vg.volumes.values()}
    for lv, part in cut_off:
        if part.name not in waiting and (
            lv.name in ours or own_pools.is_ours(lv) or orders.key_of(lv) in named
        ):
            return lv, part
    return None
