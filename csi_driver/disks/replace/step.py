"""What the steps of the work on a disk have in common."""

from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

from csi_driver.capacity.extents import Index, Leg, Run, per_disk, within
from csi_driver.disks.holders import Holder, holders_in, runs_of
from csi_driver.engine import Context, Situation, Step
from csi_driver.errors import WrongState
from csi_driver.lvm import LogicalVolume, Part, VolumeGroup
from csi_driver.metadata.group_tags import NO_CLASS
from csi_driver.metadata.orders import UNKNOWN_DISK
from csi_driver.node import Group, Inventory, derived
from csi_driver.volumes import volume_names

FOR_A_DYING_DISK = "If the old disk is dying, take it out of the node. The work then goes on without it"


class DiskStep(Step):
    # Its name in a command's JSON. A step that has none is not shown.
    action: ClassVar[str] = ""
    repeats = announces = True

    def concerns(self, disks: Set[str]) -> bool:
        """Whether these disks can leave only after it."""
        return False

    def lines(self, inventory: Inventory) -> Iterator[tuple[str, LogicalVolume | None]]:
        """As a command prints it, each with the volume that it is about."""
        yield self.describe(inventory), None


@dataclass(frozen=True)
class LegStep(DiskStep):
    """It gives a leg other extents."""

    # None for LVM's spare.
    lv: LogicalVolume | None
    part: Part
    leg: int
    target: Leg

    announces = False

    def can_start(self, inventory: Inventory, needs_whole_group: bool) -> bool:
        vg = inventory.vg
        is_held = self.lv and (self.lv.name in being_copied(inventory) or is_in_pvmove(vg, self.lv))
        is_partial = needs_whole_group and (vg.missing_disks or vg.pvmoves)
        return not (is_held or is_partial or _free(inventory).outside(self.target))

    def concerns(self, disks: Set[str]) -> bool:
        return any(run.disk in disks for run in self.part.legs[self.leg])

    def describe(self, inventory: Inventory) -> str:
        what = title_of(inventory, self.lv, self.part.name) if self.lv else self.part.name
        what = f"a leg of {what}" if len(self.part.legs) > 1 else what
        disks = " and ".join(sorted({inventory.vg.disks[run.disk].name for run in self.target}))
        return f"{self.action} {what} {'to' if self.action == 'move' else 'on'} {disks}"

    def lines(self, inventory: Inventory) -> Iterator[tuple[str, LogicalVolume | None]]:
        yield self.describe(inventory), self.lv

    def bytes_left(self, inventory: Inventory) -> int:
        return per_disk(self.target).total() * inventory.vg.extent_bytes


def waits_for_none(now: Situation, disks: Set[str]) -> bool:
    return not any(isinstance(step, DiskStep) and step.concerns(disks) for step in now.earlier)


@derived
def being_copied(inventory: Inventory) -> set[str]:
    """The logical volumes that have a classic snapshot of ours, with which LVM changes no leg."""
    return {volume.lv.origin for volume in inventory.temporary() if volume.lv.is_classic_snapshot}


def is_in_pvmove(vg: VolumeGroup, lv: LogicalVolume) -> bool:
    return any(within(pvmove.source, runs_of(lv)) for pvmove in vg.pvmoves)


@derived
def _free(inventory: Inventory) -> Index:
    return Index(run for disk in inventory.vg.disks.values() for run in disk.free)


def all_holders(context: Context) -> list[Holder]:
    return holders_in(context.inventory, context.group.classes)


def holder_of(context: Context, lv: LogicalVolume) -> Holder:
    return next(holder for holder in all_holders(context) if holder.lv.name == lv.name)


def list_what_is_freed(context: Context, holder: Holder | None = None, freed: Iterable[Run] = ()) -> None:
    """Before a step frees extents. On a leaving disk that is all of ours, listed in one go. Those on a
    missing one are listed too, as it may return."""
    tags = context.inventory.tags
    ours = (run for each in all_holders(context) if not each.is_foreign for run in each.runs)
    listed = tags.with_unwiped({run for run in ours if run.disk in tags.leaving})
    if holder:
        elsewhere = {run for run in freed if run.disk not in tags.leaving}
        listed = listed.with_unwiped(elsewhere, holder.class_name or NO_CLASS)
    context.writer.update_group(context.vg, listed)


def record_former(group: Group) -> None:
    inventory = group.cache.require()
    with suppress(WrongState):  # A node need not have a place for records.
        group.record.set_former(inventory.tags.leaving.keys() - {UNKNOWN_DISK}, inventory.vg.disks.keys())


def name_of(inventory: Inventory, lv: LogicalVolume) -> str:
    """Headroom's go by their IDs, and others by their names."""
    return next((id_ for id_, volume in inventory.volumes.items() if volume.lv.name == lv.name), lv.name)


def title_of(inventory: Inventory, lv: LogicalVolume, part: str = "") -> str:
    name, foreign = name_of(inventory, lv), {each.name: each for each in inventory.foreign()}
    if lv.is_thin_pool:
        guests = ", ".join(each.name for each in foreign.values() if each.pool == lv.name)
        whose = f"the {'metadata' if part.endswith('meta') else 'data'} of " if part else ""
        return f"{whose}thin pool {name}" + (f" (with the foreign {guests})" if guests else "")
    return (
        f"the foreign volume {name}" if lv.name in foreign else volume_names.title_of(inventory.volumes[name])
    )
