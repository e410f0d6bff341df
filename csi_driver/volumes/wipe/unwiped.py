"""Extents that are free in LVM and still hold a tenant's data.

Three things have to be removed before they can be wiped:

- a temporary snapshot in a group that lacks a disk, which blocks its source and cannot be split off;
- a RAID array that the kernel no longer starts;
- a volume with a cache, since a write through the cache does not reach all its copies of a block.

A move or a rebuild leaves such extents too.

All are first listed in tags. Once the group is whole, and before anything else is allocated, a new
temporary volume takes those extents and is wiped like any other.
"""

import logging
from collections.abc import Iterable

from csi_driver import writer
from csi_driver.capacity.extents import Run, merged, within, without
from csi_driver.lvm.changes import commands
from csi_driver.lvm.model import LogicalVolume, VolumeGroup
from csi_driver.metadata import ids, orders, volume_tags
from csi_driver.metadata.states import Event, State
from csi_driver.metadata.volume_tags import Record
from csi_driver.node.group import Group
from csi_driver.node.inventory import Inventory, Volume
from csi_driver.node.node import Node

log = logging.getLogger(__name__)

# No class has this name, so its extents are zeroed whatever any class's `wipe` says.
NO_CLASS = "-"


def is_in_the_way(volume: Volume) -> bool:
    """Whether this is a temporary snapshot that has to go now, though it can be wiped only later."""
    missing = set(volume.vg.missing_disks)
    touches_missing = bool(missing & volume.vg.disks_under(volume.lv))
    return bool(volume.record.serves and missing and (volume.lv.origin or touches_missing))


def note(inventory: Inventory, volume: Volume) -> None:
    """With the group locked, before the volume is removed."""
    note_runs(inventory.vg, {*volume.lv.runs, *volume.lv.inner_runs}, volume.record.class_name)


def note_runs(vg: VolumeGroup, runs: Iterable[Run], class_name: str) -> None:
    """With the group locked, before these extents are freed."""
    if unlisted := without(merged(runs), volume_tags.read_unwiped(vg.tags)):
        commands.retag_group(vg, set(), {volume_tags.unwiped_tag(run, class_name) for run in unlisted})


def lists(inventory: Inventory) -> list[tuple[LogicalVolume | None, dict[Run, str]]]:
    """Each with the volume that bears it, as in earlier versions, or None for the group."""
    bearers = [(None, inventory.vg.tags), *((each.lv, each.lv.tags) for each in inventory.volumes.values())]
    return [(lv, listed) for lv, tags in bearers if (listed := volume_tags.read_unwiped(tags))]


def due(inventory: Inventory) -> list[tuple[LogicalVolume | None, dict[Run, str]]]:
    """The parts of the lists that can be acted on now."""
    if "unwiped" not in inventory.memo:
        vg = inventory.vg
        each_due = (
            (lv, {run: name for run, name in listed.items() if _is_due(inventory, run)})
            for lv, listed in (lists(inventory) if vg.writable and not vg.missing_disks else ())
        )
        inventory.memo["unwiped"] = [(lv, listed) for lv, listed in each_due if listed]
    found: list[tuple[LogicalVolume | None, dict[Run, str]]] = inventory.memo["unwiped"]
    return found


def _is_due(inventory: Inventory, run: Run) -> bool:
    """Not while its disk is closed, nor while the volume that it was listed for is still to be removed. While
    a disk is leaving, that work decides, and no class is offered a listed extent."""
    vg, disk = inventory.vg, inventory.vg.disks.get(run.disk)
    moving = (each for pvmove in vg.pvmoves for each in (*pvmove.source, *pvmove.target))
    if orders.leaving(vg.tags) or within([run], moving):
        return False
    leaving = (*inventory.where(State.DELETED, State.WIPING), *inventory.temporary())
    held = [each for volume in leaving for each in (*volume.lv.runs, *volume.lv.inner_runs)]
    return disk is None or (disk.allocatable and bool(without([run], held)))


def reserve(node: Node, group: Group, bearer: LogicalVolume | None, listed: dict[Run, str]) -> None:
    """With the group locked. Extents that are no longer free, or whose disk has left, need nothing."""
    for class_name in sorted(set(listed.values())):
        vg = group.cache.require().vg
        free = [run for disk in vg.disks.values() for run in disk.free]
        others = without(free, [run for run, name in listed.items() if name == class_name])
        if runs := merged(without(free, others)):
            id_ = ids.new_id(ids.Kind.TEMPORARY, node.node_label, group.name)
            log.info("%s takes extents that were left unwiped", id_)
            record = Record(id_, State.WIPING, class_name, "linear", "zero", serves=id_)
            commands.create_on(
                vg, ids.lv_name_of(id_), writer.first_tags(record, Event.RESERVE_UNWIPED), runs
            )
    tags = {volume_tags.unwiped_tag(run, name) for run, name in listed.items()}
    if bearer:
        commands.retag(bearer, tags, set())
    else:
        commands.retag_group(group.cache.require().vg, tags, set())
    node.jobs.announce()
