"""From a group's inventory to a class's capacity. Nothing here reads a disk."""

from collections.abc import Set
from dataclasses import dataclass, replace

from csi_driver.capacity import Figures, Layout, layout_of
from csi_driver.capacity.sharing import Sharing
from csi_driver.classes import shares
from csi_driver.classes.backend import ClassCapacity, Members
from csi_driver.classes.backends import backend_of
from csi_driver.classes.disks import closed_disks, extra_partitions, how_to_open, why_left_out
from csi_driver.classes.thin import pool_sites
from csi_driver.config import StorageClass
from csi_driver.engine import Context, Step
from csi_driver.lvm import VolumeGroup
from csi_driver.metadata import volume_tags
from csi_driver.node import Classes, Group, Inventory, Projection, derived

# Upper bounds on LVM's metadata text, in bytes.
_LV_TEXT = 600
_SEGMENT_TEXT = 220
_STRIPE_TEXT = 40
_LATER_TAGS_TEXT = 64
# What a volume of Kubernetes takes.
_USUAL_LV_TEXT = 360
_USUAL_TAGS_TEXT = 400


def capacity_of(
    inventory: Inventory,
    classes: Classes,
    name: str,
    without: Set[str] = frozenset(),
    projection: Projection | None = None,
) -> ClassCapacity:
    """The capacity of one of a group's classes, as it would be `without` the volumes of these IDs. While a
    disk is leaving, it must be given the `projection`."""
    assert bool(projection) == bool(inventory.tags.leaving)
    if projection is None:
        return _with_unbuilt_room(inventory, classes, name, frozenset(without))
    # No pool grows meanwhile.
    capacity = _worked_out(projection.inventory, classes, name, frozenset(without), 0)
    obstacle = _obstacle(inventory, layout_of(classes[name].layout))
    if reason := obstacle or (projection.obstacle and f"group {inventory.vg.name}: {projection.obstacle}"):
        soon = capacity if not obstacle and projection.is_brief else None
        return ClassCapacity(capacity.figures.blocked(reason), basis=capacity.basis, soon=soon)
    # The order may yet be cancelled.
    return replace(capacity, unrecorded=None)


def capacity_in(
    group: Group, inventory: Inventory, name: str, without: Set[str] = frozenset()
) -> ClassCapacity:
    return capacity_of(inventory, group.classes, name, without, group.projection(inventory))


def rivals_of(vg: VolumeGroup, classes: Classes, name: str) -> tuple[str, ...]:
    """The other classes of the group that draw on the same disks or pool. With none, the ledger is exact."""
    draws = {each: backend_of(settings).draws_on(vg, settings) for each, settings in classes.items()}
    return tuple(other for other in classes if other != name and draws[other] & draws[name])


@derived
def _with_unbuilt_room(inventory: Inventory, classes: Classes, name: str, without: Set[str]) -> ClassCapacity:
    built = _worked_out(inventory, classes, name, without, 0)
    if more := pool_sites.unbuilt_bytes(inventory, classes, name):
        return replace(_worked_out(inventory, classes, name, without, more), built=built)
    return built


@derived
def _worked_out(
    inventory: Inventory, classes: Classes, name: str, without: Set[str], unbuilt_bytes: int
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
        unbuilt_bytes=unbuilt_bytes,
    )
    capacity = backend_of(settings).capacity(inventory, name, settings, members)
    if members.budget and (why := shares.why_nothing(vg, classes, name, members.budget)):
        return ClassCapacity(Figures(capacity.figures.step).blocked(why), basis=capacity.basis)
    if not capacity.figures.total and capacity.figures.obstacle and (unused := _why_unused(vg, settings)):
        reason = "; ".join((capacity.figures.obstacle, *unused))
        capacity = replace(capacity, figures=capacity.figures.blocked(reason))
    if obstacle := _obstacle(inventory, layout):
        return ClassCapacity(capacity.figures.blocked(obstacle), basis=capacity.basis)
    if 0 < vg.max_volumes <= len(vg.volumes) - len(released):
        obstacle = f"group {vg.name} has reached its own limit of {vg.max_volumes} logical volumes"
        return replace(capacity, figures=replace(capacity.figures, obstacle=obstacle))
    return capacity


def _why_unused(vg: VolumeGroup, settings: StorageClass) -> list[str]:
    closed, extra = closed_disks(vg, settings), [disk.name for disk in extra_partitions(vg, settings)]
    return [say(disks) for say, disks in ((how_to_open, closed), (why_left_out, extra)) if disks]


def _obstacle(inventory: Inventory, layout: Layout) -> str | None:
    """Why LVM could allocate nothing in this group, whatever is free."""
    vg = inventory.vg
    if vg.missing_disks:
        back = any(vg.disks[uuid].is_here for uuid in vg.missing_disks)
        restore = ", which is back and needs `headroom rejoin`" * back
        return f"group {vg.name} is missing {vg.describe(vg.missing_disks)}{restore}"
    if shrunken := vg.shrunken_disks:
        return f"group {vg.name} has extents beyond the end of {vg.describe(shrunken)}, which has shrunk"
    if not vg.writable:
        return f"group {vg.name} is read-only"
    if vg.metadata_free_bytes < metadata_reserve_bytes(inventory, layout):
        return f"the LVM metadata area of group {vg.name} is full"
    return None


@dataclass(frozen=True)
class RecordLegs(Step):
    class_name: str
    assignment: Sharing

    def describe(self, inventory: Inventory) -> str:
        return f"record the leg assignment of class {self.class_name}"

    def run(self, context: Context) -> None:
        tags = context.inventory.tags
        sharing = {**tags.sharing, self.class_name: self.assignment}
        context.writer.update_group(context.vg, replace(tags, sharing=sharing))


def metadata_reserve_bytes(inventory: Inventory, layout: Layout) -> int:
    """Room for the wordiest next volume, spread over every free run, and for the tags that the volumes
    here may yet need. LVM also keeps the command line, and a copy of the tags on each leg's metadata."""
    parts = layout.metadata_extents * layout.legs
    runs = sum(len(disk.free) for disk in inventory.vg.disks.values())
    return (
        (2 + parts) * volume_tags.MAX_RECORD_BYTES
        + (2 + 2 * parts) * _LV_TEXT
        + runs * (_SEGMENT_TEXT + layout.legs * _STRIPE_TEXT)
        + len(inventory.volumes) * _LATER_TAGS_TEXT
    )


def volumes_in_metadata(inventory: Inventory, layout: Layout) -> int:
    """About how many more volumes LVM's metadata area holds, each of one segment with the usual tags."""
    parts = layout.metadata_extents * layout.legs
    each = (1 + parts) * _USUAL_TAGS_TEXT + (1 + 2 * parts) * _USUAL_LV_TEXT + _LATER_TAGS_TEXT
    spare = inventory.vg.metadata_free_bytes - metadata_reserve_bytes(inventory, layout)
    return max(0, spare // each + 1)
