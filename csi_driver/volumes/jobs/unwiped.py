"""Extents that are free in LVM and still hold a tenant's data.

Three things have to be removed before they can be wiped:

- a temporary snapshot in a group that lacks a disk, which blocks its source and cannot be split off;
- a RAID array that the kernel no longer starts;
- a volume with a cache, since a write through the cache does not reach all its copies of a block.

Their extents are first listed in tags. Once the group is whole, and before anything else is allocated, a new
temporary volume takes those extents and is wiped like any other.
"""

import logging

from csi_driver.capacity.extents import Run, merged, without
from csi_driver.errors import WrongState
from csi_driver.lvm import commands
from csi_driver.lvm.model import LogicalVolume
from csi_driver.volumes.state import ids, records, writing
from csi_driver.volumes.state.group import Group
from csi_driver.volumes.state.inventory import Inventory, Volume
from csi_driver.volumes.state.records import Record
from csi_driver.volumes.state.states import Event, State
from csi_driver.volumes.state.store import Store

log = logging.getLogger(__name__)

_LASTING = tuple(state for state in State if state is not State.BUILDING)


def is_in_the_way(volume: Volume) -> bool:
    """Whether this is a temporary snapshot that has to go now, though it can be wiped only later."""
    missing = set(volume.vg.missing_disks)
    touches_missing = bool(missing & volume.vg.disks_under(volume.lv))
    return bool(volume.record.serves and missing and (volume.lv.origin or touches_missing))


def note(inventory: Inventory, volume: Volume) -> None:
    """With the group locked, before the volume is removed."""
    vg = inventory.vg
    runs = merged({*volume.lv.runs, *volume.lv.inner_runs})
    tags = {records.unwiped_tag(run, volume.record.class_name) for run in runs}
    if not vg.missing_disks:
        if not tags <= vg.tags:
            commands.retag_group(vg, set(), tags)
        return
    # The group's own tags cannot be changed now, but those of a volume can.
    others = (
        other for other in inventory.where(*_LASTING) if not other.record.serves and other.id != volume.id
    )
    bearer = inventory.volumes.get(volume.record.source) or next(others, None)
    if bearer is None:
        raise WrongState("it can be wiped only once its group has all its disks")
    commands.retag(bearer.lv, tags & bearer.lv.tags, tags)


def due(inventory: Inventory) -> list[tuple[LogicalVolume | None, dict[Run, str]]]:
    """The lists that can be acted on now, each with the volume that bears it, or None for the group."""
    if "unwiped" not in inventory.memo:
        vg = inventory.vg
        bearers = [(None, vg.tags), *((each.lv, each.lv.tags) for each in inventory.volumes.values())]
        lists = (
            (lv, {run: name for run, name in records.read_unwiped(tags).items() if _is_due(inventory, run)})
            for lv, tags in (bearers if vg.writable and not vg.missing_disks else ())
        )
        inventory.memo["unwiped"] = [(lv, listed) for lv, listed in lists if listed]
    found: list[tuple[LogicalVolume | None, dict[Run, str]]] = inventory.memo["unwiped"]
    return found


def _is_due(inventory: Inventory, run: Run) -> bool:
    """Not while its disk is closed, nor while the volume that it was listed for is still to be removed."""
    disk = inventory.vg.disks.get(run.disk)
    leaving = (*inventory.where(State.DELETED, State.WIPING), *inventory.temporary())
    held = [each for volume in leaving for each in (*volume.lv.runs, *volume.lv.inner_runs)]
    return disk is None or (disk.allocatable and bool(without([run], held)))


def reserve(store: Store, group: Group, bearer: LogicalVolume | None, listed: dict[Run, str]) -> None:
    """With the group locked. Extents that are no longer free, or whose disk has left, need nothing."""
    for class_name in sorted(set(listed.values())):
        vg = group.cache.require().vg
        free = [run for disk in vg.disks.values() for run in disk.free]
        others = without(free, [run for run, name in listed.items() if name == class_name])
        if runs := merged(without(free, others)):
            id_ = ids.new_id(ids.Kind.TEMPORARY, store.node_label, group.name)
            log.info("%s takes extents that were left unwiped", id_)
            record = Record(id_, State.WIPING, class_name, "linear", "zero", serves=id_)
            commands.create_on(
                vg, ids.lv_name_of(id_), writing.first_tags(record, Event.RESERVE_UNWIPED), runs
            )
    tags = {records.unwiped_tag(run, name) for run, name in listed.items()}
    if bearer:
        commands.retag(bearer, tags, set())
    else:
        commands.retag_group(group.cache.require().vg, tags, set())
    store.jobs.announce()
