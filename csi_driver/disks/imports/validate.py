"""Checking an import before it is ordered. Nothing here changes anything."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from csi_driver.capacity import layout_of
from csi_driver.classes import backend_of, capacity_in
from csi_driver.classes.capacity import metadata_reserve_bytes
from csi_driver.disks.discovery import blank
from csi_driver.disks.imports import source
from csi_driver.disks.imports.merge import Merge
from csi_driver.errors import InvalidRequest, WrongState
from csi_driver.lvm import LogicalVolume, VolumeGroup, advice, hidden, namesakes, settings, usage
from csi_driver.lvm.group_text import GroupText
from csi_driver.metadata import ids
from csi_driver.node import Group, Inventory, Node
from csi_driver.node.import_orders import ImportOrder
from csi_driver.node.ownership import NotOurs


@dataclass(frozen=True)
class Proposal:
    group: Group
    order: ImportOrder
    theirs: Inventory
    # None if this node does not have the group.
    ours: Inventory | None

    @property
    def merge(self) -> Merge | None:
        return Merge(self.ours.vg, self.theirs.vg, self.order.uuid) if self.ours else None

    @property
    def makers(self) -> set[str]:
        return set(map(ids.node_of, self.theirs.volumes)) - {self.order.node}

    def outcome(self) -> Inventory:
        vg = (
            self.merge.outcome()
            if self.merge
            else replace(self.theirs.vg, name=self.group.name, writable=True)
        )
        # How full a pool is shows only once it is active.
        pools = {
            lv.name: replace(lv, data_percent=lv.data_percent or 0)
            for lv in vg.volumes.values()
            if lv.is_thin_pool
        }
        return Inventory(replace(vg, volumes=vg.volumes | pools))


def own_groups(node: Node, node_label: str) -> dict[Group, Inventory]:
    """A command that cannot tell the node's name reads other nodes' groups too."""
    found = {}
    for group in node.groups.values():
        with suppress(NotOurs):
            inventory = group.cache.read(report=True)
            if inventory and inventory.tags.owner in ("", node_label, group.record.read_if_sound().owner):
                found[group] = inventory
    return found


def propose(
    node: Node, own: dict[Group, Inventory], vg: VolumeGroup, node_label: str, partial: bool
) -> Proposal:
    theirs = Inventory(vg)
    group = _group_for(node, theirs)
    ours, known = own.get(group), group.record.read()
    if ours is None and known.has_group and vg.uuid not in (known.uuid, *known.served):
        raise WrongState(
            f"this node's own group {group.name} is not here. {advice.for_lost_group(group.name)}"
        )
    if cause := group.record.why_not_kept():
        raise WrongState(f"group {group.name}: {cause}")
    keeps_its_name = ours is None and vg.name == group.name
    _require_whole(vg, partial, is_merged=ours is not None)
    here = [disk for disk in vg.disks.values() if disk.is_here]
    uuid = vg.uuid if keeps_its_name else blank.new_uuid()
    order = ImportOrder(
        disks={disk.uuid: disk.path for disk in here},
        sources=source.owners_on(here),
        node=node_label,
        name=f"headroom_import_{uuid[:6]}" if ours else group.name,
        uuid=uuid,
        into=ours.vg.uuid if ours else "",
    )
    proposal = Proposal(group, order, theirs, ours)
    if reasons := list(dict.fromkeys(_obstacles(proposal, own))):
        raise WrongState(f"it cannot be imported, and nothing was changed: {'; '.join(reasons[:5])}")
    return proposal


def _group_for(node: Node, theirs: Inventory) -> Group:
    """That of its volumes' classes, or else that of its name."""
    classes = (node.config.classes.get(volume.record.class_name) for volume in theirs.volumes.values())
    names = {each.volume_group for each in classes if each} or set(node.groups)
    if theirs.vg.name in names:
        return node.groups[theirs.vg.name]
    if len(names) > 1:
        raise InvalidRequest(
            f"nothing tells which of {', '.join(sorted(names))} is to get the disks of group {theirs.vg.name}"
        )
    return node.groups[names.pop()]


def _require_whole(vg: VolumeGroup, partial: bool, is_merged: bool) -> None:
    absent = [disk.uuid for disk in vg.disks.values() if not disk.is_here]
    if unnamed := sorted(disk.path for disk in source.disks_of(absent)):
        raise InvalidRequest(f"that is only a part of group {vg.name}. Name {' and '.join(unnamed)} too")
    if absent and (is_merged or not partial):
        raise WrongState(
            f"that is only a part of group {vg.name}, which is missing {vg.describe(absent)}. If that is "
            "gone for good, --partial imports the rest, but only on a node that does not have the group"
        )


def _obstacles(proposal: Proposal, own: dict[Group, Inventory]) -> Iterator[str]:
    group, theirs, vg = proposal.group, proposal.theirs, proposal.theirs.vg
    yield from theirs.unreadable.values()
    yield from (f"{name} is in use on this host" for name in usage.devices_in_use(vg.uuid))
    yield from hidden_disks(vg)
    for inventory in own.values():
        if vg.uuid == inventory.vg.uuid or not vg.disks.keys().isdisjoint(inventory.vg.disks):
            yield f"it is a copy, or an earlier state, of this node's group {inventory.vg.name}"
        yield from (f"this node has {id_} already" for id_ in theirs.volumes if id_ in inventory.volumes)
    for record in (each.record for each in theirs.volumes.values() if each.visible):
        if (settings_here := group.classes.get(record.class_name)) is None:
            yield f"it has volumes of class {record.class_name}, which is not configured on {group.name}"
        elif (layout := layout_of(settings_here.layout).name) != record.layout:
            yield f"its volumes of class {record.class_name} are {record.layout}, but here that is {layout}"
    if proposal.ours and (merge := proposal.merge):
        yield from merge.obstacles()
        yield from lack_of_room(group, proposal.ours, merge.to_copy)
        yield from _lack_of_metadata_room(group, proposal.ours, merge)


def hidden_disks(vg: VolumeGroup) -> Iterator[str]:
    """A devices file is given them."""
    if not settings.current().lists_devices:
        seen = {*(row["pv_uuid"] for row in hidden.members()), *namesakes.disks()}
        for disk in (each for each in vg.disks.values() if each.is_here and each.uuid not in seen):
            yield f"a filter in lvm.conf hides {disk.path}"


def lack_of_room(group: Group, ours: Inventory, to_copy: Collection[LogicalVolume]) -> Iterator[str]:
    for name, each in group.classes.items():
        pool = backend_of(each).pool_name(each)
        needed = sum(lv.size_bytes for lv in to_copy if lv.pool == pool)
        capacity = capacity_in(group, ours, name)
        if needed > (room := max(0, (capacity.built or capacity).lendable_bytes)):
            yield (
                f"its thin volumes have {needed} bytes, and must be copied into this node's pool {pool}, "
                f"which has room for {room}. Import it on a node whose pool is empty, or has that room"
            )


def _lack_of_metadata_room(group: Group, ours: Inventory, merge: Merge) -> Iterator[str]:
    layouts = (layout_of(each.layout) for each in group.classes.values())
    reserve = max(metadata_reserve_bytes(ours, layout) for layout in layouts)
    own_text, their_text = (_text_bytes(vg) for vg in (merge.ours, merge.theirs))
    if (
        min(merge.ours.metadata_free_bytes - their_text, merge.theirs.metadata_free_bytes - own_text)
        < reserve
    ):
        yield "LVM's metadata areas are too small for the volumes of both groups"


def _text_bytes(vg: VolumeGroup) -> int:
    return len(str(GroupText.newest_on([each for each in vg.disks.values() if each.is_here], vg.uuid)))
