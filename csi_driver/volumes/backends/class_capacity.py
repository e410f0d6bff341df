"""From a group's inventory to a class's capacity. Nothing here reads a disk."""

from collections.abc import Mapping, Set
from dataclasses import replace

from csi_driver.capacity.figures import Figures
from csi_driver.capacity.layouts import Layout, layout_of
from csi_driver.config import StorageClass
from csi_driver.lvm.model import VolumeGroup
from csi_driver.volumes.backends.choosing import backend_of
from csi_driver.volumes.backends.class_disks import closed_disks, how_to_open
from csi_driver.volumes.backends.interface import ClassCapacity, Members
from csi_driver.volumes.backends.metadata_area import metadata_reserve_bytes
from csi_driver.volumes.state.inventory import Inventory


def capacity_of(
    inventory: Inventory, name: str, settings: StorageClass, without: Set[str] = frozenset()
) -> ClassCapacity:
    """A class's capacity, as it would be `without` the volumes of these IDs."""
    key = (name, settings, frozenset(without))
    if key not in inventory.memo:
        inventory.memo[key] = _worked_out(inventory, name, settings, without)
    capacity: ClassCapacity = inventory.memo[key]
    return capacity


def rivals_of(vg: VolumeGroup, classes: Mapping[str, StorageClass], name: str) -> tuple[str, ...]:
    """The other classes of the group that draw on the same disks or pool. With none, the ledger is exact."""
    draws = {each: backend_of(settings).draws_on(vg, settings) for each, settings in classes.items()}
    return tuple(other for other in classes if other != name and draws[other] & draws[name])


def _worked_out(inventory: Inventory, name: str, settings: StorageClass, without: Set[str]) -> ClassCapacity:
    vg, layout = inventory.vg, layout_of(settings.layout)
    own = {}
    for volume in inventory.of_class(name):
        record = volume.record
        if record.id in without:
            continue
        if record.layout == layout.name:
            own[record.id] = volume
        elif not record.deleted:
            reason = f"its layout is now {layout.name}, but it still has volumes of layout {record.layout}"
            return ClassCapacity(Figures().blocked(reason))
    released = [inventory.volumes[id_] for id_ in without if id_ in inventory.volumes]
    others = [volume for id_, volume in inventory.volumes.items() if id_ not in own and id_ not in without]
    members = Members(
        own=list(own.values()),
        neighbours=[volume for volume in others if not volume.record.serves],
        temporary=[volume for volume in others if volume.record.serves],
        released=released,
    )
    capacity = backend_of(settings).capacity(inventory, name, settings, members)
    if not capacity.figures.total and capacity.figures.obstacle and (closed := closed_disks(vg, settings)):
        reason = f"{capacity.figures.obstacle}; {how_to_open(closed)}"
        capacity = replace(capacity, figures=capacity.figures.blocked(reason))
    if obstacle := _obstacle(inventory, layout):
        return ClassCapacity(capacity.figures.blocked(obstacle), basis=capacity.basis)
    if 0 < vg.max_volumes <= len(vg.volumes) - len(released):
        obstacle = f"group {vg.name} has reached its own limit of {vg.max_volumes} logical volumes"
        return replace(capacity, figures=replace(capacity.figures, obstacle=obstacle))
    return capacity


def _obstacle(inventory: Inventory, layout: Layout) -> str | None:
    """Why LVM could allocate nothing in this group, whatever is free."""
    vg = inventory.vg
    if vg.missing_disks:
        back = any(vg.disks[uuid].is_here for uuid in vg.missing_disks)
        restore = ", which is back and needs `vgextend --restoremissing`" * back
        return f"group {vg.name} is missing {vg.describe(vg.missing_disks)}{restore}"
    if not vg.writable:
        return f"group {vg.name} is read-only"
    if vg.metadata_free_bytes < metadata_reserve_bytes(inventory, layout):
        return f"the LVM metadata area of group {vg.name} is full"
    return None
