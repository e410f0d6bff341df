"""From a group's inventory to a class's capacity. Nothing here reads a disk."""

from collections.abc import Mapping, Set
from dataclasses import replace

from csi_driver.capacity.figures import Figures
from csi_driver.capacity.layouts import Layout, layout_of
from csi_driver.classes import shares
from csi_driver.classes.backend import ClassCapacity, Members
from csi_driver.classes.backends import backend_of
from csi_driver.classes.disks import closed_disks, how_to_open
from csi_driver.classes.metadata_area import metadata_reserve_bytes
from csi_driver.config import StorageClass
from csi_driver.disks.replace import projection
from csi_driver.lvm.model import VolumeGroup
from csi_driver.node.inventory import Inventory


def capacity_of(
    inventory: Inventory, classes: Mapping[str, StorageClass], name: str, without: Set[str] = frozenset()
) -> ClassCapacity:
    """The capacity of one of a group's classes, as it would be `without` the volumes of these IDs."""
    key = (name, tuple(classes.items()), frozenset(without))
    if key not in inventory.memo:
        work_out = _during_disk_work if projection.has_leaving_disk(inventory) else _worked_out
        inventory.memo[key] = work_out(inventory, classes, name, without)
    capacity: ClassCapacity = inventory.memo[key]
    return capacity


def rivals_of(vg: VolumeGroup, classes: Mapping[str, StorageClass], name: str) -> tuple[str, ...]:
    """The other classes of the group that draw on the same disks or pool. With none, the ledger is exact."""
    draws = {each: backend_of(settings).draws_on(vg, settings) for each, settings in classes.items()}
    return tuple(other for other in classes if other != name and draws[other] & draws[name])


def _during_disk_work(
    inventory: Inventory, classes: Mapping[str, StorageClass], name: str, without: Set[str]
) -> ClassCapacity:
    capacity = _worked_out(projection.projected(inventory, classes), classes, name, without)
    of_the_work = projection.obstacle(inventory, classes)
    obstacle = _obstacle(inventory, layout_of(classes[name].layout))
    if reason := obstacle or (of_the_work and f"group {inventory.vg.name}: {of_the_work}"):
        soon = capacity if not obstacle and projection.obstacle_ends_soon(inventory, classes) else None
        return ClassCapacity(capacity.figures.blocked(reason), basis=capacity.basis, soon=soon)
    # The order may yet be cancelled.
    return replace(capacity, unrecorded=None)


def _worked_out(
    inventory: Inventory, classes: Mapping[str, StorageClass], name: str, without: Set[str]
) -> ClassCapacity:
    settings = classes[name]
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

    def budget_owner(class_name: str) -> str | None:
        return class_name if class_name in classes and classes[class_name].share else None

    members = Members(
        own=list(own.values()),
        neighbours=[volume for volume in others if not volume.record.serves],
        temporary=[
            volume
            for volume in others
            if volume.record.serves and budget_owner(volume.record.class_name) == budget_owner(name)
        ],
        released=released,
        budget=shares.budget_of(inventory, classes, name, without),
    )
    capacity = backend_of(settings).capacity(inventory, name, settings, members)
    if members.budget and (why := shares.why_nothing(vg, classes, name, members.budget)):
        return ClassCapacity(Figures(capacity.figures.step).blocked(why), basis=capacity.basis)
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
        restore = ", which is back and needs `headroom rejoin`" * back
        return f"group {vg.name} is missing {vg.describe(vg.missing_disks)}{restore}"
    if not vg.writable:
        return f"group {vg.name} is read-only"
    if vg.metadata_free_bytes < metadata_reserve_bytes(inventory, layout):
        return f"the LVM metadata area of group {vg.name} is full"
    return None
