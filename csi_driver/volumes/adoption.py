"""Taking an existing logical volume into a class, and giving it back. Its contents are only ever read.

Its new name keeps its former driver from finding it, and so from deleting it.
"""

from dataclasses import dataclass, replace

import msgspec

from csi_driver.capacity import Figures, layout_of
from csi_driver.classes import backend_of, capacity_in
from csi_driver.config import StorageClass
from csi_driver.engine import Writer
from csi_driver.errors import InvalidRequest, NotFound, WrongState
from csi_driver.host import filesystems, mapper
from csi_driver.host.filesystems import FILESYSTEMS
from csi_driver.lvm import LogicalVolume, VolumeGroup
from csi_driver.metadata import RAW, Record, State, ids, volume_tags
from csi_driver.node import Group, Inventory, Node, Volume
from csi_driver.spelling import suggestion
from csi_driver.volumes import volume_names
from csi_driver.volumes.attach import attachments


@dataclass(frozen=True)
class AdoptRequest:
    # GROUP/NAME, or any other name or path of the logical volume.
    source: str
    class_name: str | None = None
    # A filesystem or RAW. None for whatever it holds.
    kind: str | None = None
    name: str = ""
    namespace: str = ""
    claim: str = ""


@dataclass(frozen=True)
class Adoption:
    # With the record that it is to have. An empty `content` is not known until the volume is active.
    volume: Volume
    before: Figures
    after: Figures
    done: bool = False


def plan(node: Node, writer: Writer, request: AdoptRequest) -> Adoption:
    group, inventory, name = _locate(node, request.source)
    vg = inventory.vg
    if name not in vg.volumes and (adopted := _adopted_as(inventory, name)):
        of = adopted.record.class_name
        figures = capacity_in(group, inventory, of).figures if of in group.classes else Figures()
        return Adoption(adopted, figures, figures, done=True)
    lv = vg.volumes.get(name)
    if lv is None:
        raise NotFound(f"group {vg.name} has no logical volume {name!r}{suggestion(name, vg.volumes)}")
    _refuse_unfit(inventory, lv)
    class_name = _class_for(group, vg, lv, request.class_name)
    settings, id_ = group.classes[class_name], ids.new_id(ids.Kind.VOLUME, node.node_label, group.name)
    content = _content(writer, vg, lv, request.kind) if lv.active else request.kind or ""
    record = Record(
        id=id_,
        state=State.READY,
        class_name=class_name,
        layout=layout_of(settings.layout).name,
        wipe=settings.wipe,
        name=request.name or f"adopted-{ids.lv_name_of(id_).removeprefix('vol_')}",
        access=content,
        content=content,
        # So that staging leaves the size of its filesystem alone.
        filled_bytes=lv.size_bytes,
        claim=request.claim,
        namespace=request.namespace,
        adopted=lv.name,
    )
    if node.lookup.named(ids.Kind.VOLUME, record.name):
        raise WrongState(f"a volume named {record.name!r} exists on this node")
    ours = replace(lv, name=ids.lv_name_of(id_), tags=record.tags())
    others = {other: each for other, each in vg.volumes.items() if other != lv.name}
    after = Inventory(replace(vg, volumes=others | {ours.name: ours}))
    _refuse_over_limits(after, class_name, settings)
    now, then = (capacity_in(group, each, class_name).figures for each in (inventory, after))
    return Adoption(Volume(record, lv, vg), now, then)


def adopt(node: Node, writer: Writer, planned: Adoption) -> Volume:
    record, lv, vg = planned.volume
    if planned.done:
        return planned.volume
    if lv.active is False:
        writer.activate(vg, lv)
        content = _content(writer, vg, lv, record.content or None)
    else:
        content = record.content or RAW
    writer.adopt(Volume(msgspec.structs.replace(record, content=content, access=content), lv, vg))
    return node.lookup.get(record.id, ids.Kind.VOLUME)


def plan_undo(node: Node, source: str) -> tuple[LogicalVolume, str]:
    """The adopted volume of this name, present or former, and the name that it is to have again."""
    inventories = list(_inventories(node).values())
    found = [volume for each in inventories for volume in each.volumes.values() if volume.id == source]
    if not (found := found or volume_names.matches(source, inventories)):
        # An undo that was cut short has left only tags.
        for lv in (lv for each in inventories for lv in each.foreign()):
            named = volume_tags.id_tag(source) in lv.tags or volume_names.is_called(lv, source)
            if named and volume_tags.adopted_tag(lv.name) in lv.tags:
                return lv, lv.name
        raise NotFound(f"no volume on this node was adopted as {source!r}")
    volume = volume_names.only(source, found)
    former = volume.record.adopted
    if not former:
        raise WrongState(f"{volume.id} was made by Headroom, and not adopted")
    if volume.record.state is not State.READY:
        raise WrongState(f"{volume.id} has been deleted")
    if _stays_open(volume.lv) or attachments.mounts_of(volume.id) or volume.id in node.being_read():
        raise WrongState(f"{volume.id} is in use: unmount it, and let copies of it end")
    if former in volume.vg.volumes:
        raise WrongState(f"group {volume.vg.name} has another logical volume named {former}")
    return volume.lv, former


def _inventories(node: Node) -> dict[str, Inventory]:
    """Of every group that is here, since a name must be free in all."""
    read = {name: group.cache.read(report=True) for name, group in node.groups.items()}
    return {name: inventory for name, inventory in read.items() if inventory}


def _locate(node: Node, source: str) -> tuple[Group, Inventory, str]:
    """The name may be that of no volume, or one that a volume had before it was adopted."""
    inventories, given = _inventories(node), volume_names.tidied(source)
    found = {
        (group, name)
        for group, inventory in inventories.items()
        for name in (*inventory.vg.volumes, *(v.record.adopted for v in inventory.where(State.READY)))
        if name and given in volume_names.lvm_names(group, name)
    } or {(lv.group, lv.name) for lv in volume_names.behind_node(given, inventories.values())}
    if len(found) > 1:
        choices = ", ".join(f"{group}/{name}" for group, name in sorted(found))
        raise InvalidRequest(f"{source!r} could be any of {choices}")
    group, name = found.pop() if found else volume_names.split(given)
    if not group:
        names = (lv.name for each in inventories.values() for lv in each.foreign())
        groups = ", ".join(node.groups)
        raise NotFound(f"{source!r} is no logical volume in the groups {groups}{suggestion(given, names)}")
    if group not in node.groups:
        raise NotFound(f"no class is on group {group!r}; the configuration has {', '.join(node.groups)}")
    if group not in inventories:
        raise NotFound(f"volume group {group} is not on this node")
    return node.groups[group], inventories[group], name


def _adopted_as(inventory: Inventory, name: str) -> Volume | None:
    found = [v for v in inventory.volumes.values() if v.record.adopted == name and not v.record.deleted]
    if len(found) > 1:
        raise WrongState(
            f"several volumes had the name {name}; name one by its ID: {', '.join(v.id for v in found)}"
        )
    return found[0] if found else None


def _stays_open(lv: LogicalVolume) -> bool:
    return lv.is_open and mapper.stays_open(lv.device_name)


def _refuse_unfit(inventory: Inventory, lv: LogicalVolume) -> None:
    snapshots = [other.name for other in inventory.vg.volumes.values() if other.origin == lv.name]
    thins = [other.name for other in inventory.foreign() if other.pool == lv.name]
    for unfit, why in (
        (
            lv.is_thin_pool,
            f"it is a thin pool. Give a class the layout {{type: thin, pool: {lv.name}}}"
            + (f", and adopt the volumes in it: {', '.join(thins)}" if thins else ""),
        ),
        (lv not in inventory.foreign() or lv.name in inventory.unreadable, "it is Headroom's already"),
        (_stays_open(lv), "it is in use. Stop its workload and unmount it"),
        (inventory.vg.missing_disks, "its group is missing a disk"),
        (not lv.writable, "it is read-only"),
        (lv.origin and not lv.is_thin, "it is a classic snapshot"),
        (snapshots and not lv.is_thin, f"it has the snapshot {', '.join(snapshots)}"),
    ):
        if unfit:
            raise WrongState(f"{lv.full_name} cannot be adopted: {why}")


def _refuse_over_limits(after: Inventory, name: str, settings: StorageClass) -> None:
    sizes = [volume.size_bytes for volume in after.of_class(name)]
    if len(sizes) > settings.max_volumes:
        raise WrongState(f"class {name} has reached its limit of {settings.max_volumes} volumes")
    # A percentage is of a total that grows with each adoption, so it cannot be judged by one.
    if isinstance(settings.quota, int) and sum(sizes) > settings.quota:
        raise WrongState(f"class {name} would hold {sum(sizes)} bytes, above its quota of {settings.quota}")


def _content(writer: Writer, vg: VolumeGroup, lv: LogicalVolume, wanted: str | None) -> str:
    """Never BLANK, so an adopted volume is never formatted."""
    found = None if wanted == RAW else filesystems.probe(writer.open_lv(vg, lv).path)
    if wanted not in (None, RAW, found):
        raise WrongState(f"{lv.full_name} holds {found or 'no filesystem that can be found'}, not {wanted}")
    if wanted is None and found not in FILESYSTEMS:
        raise WrongState(
            f"{lv.full_name} holds {found or 'no filesystem that can be found'}, "
            f"and Headroom mounts {', '.join(FILESYSTEMS)}. For a raw block volume, say --as block"
        )
    return found or RAW


def _class_for(group: Group, vg: VolumeGroup, lv: LogicalVolume, wanted: str | None) -> str:
    if wanted is not None and wanted not in group.classes:
        raise NotFound(f"group {group.name} has no class {wanted!r}, only {', '.join(group.classes)}")
    reasons = {
        name: _mismatch(vg, lv, group.classes[name]) for name in ([wanted] if wanted else group.classes)
    }
    fitting = [name for name, reason in reasons.items() if reason is None]
    if not fitting:
        why = "; ".join(f"not class {name}, as {reason}" for name, reason in reasons.items())
        raise WrongState(f"{lv.full_name} matches no class: {why}")
    if len(fitting) > 1:
        raise InvalidRequest(f"{lv.full_name} matches the classes {', '.join(fitting)}: choose with --class")
    return fitting[0]


def _mismatch(vg: VolumeGroup, lv: LogicalVolume, settings: StorageClass) -> str | None:
    layout = layout_of(settings.layout)
    if settings.encrypted:
        return "that class is encrypted, and an adopted volume is not"
    # raid5 and raid6 come in kinds, such as raid5_ls, which differ only in where the parity lies.
    if lv.segment_type.partition("_")[0] != layout.kind:
        return f"it is {lv.segment_type}, and the class is {layout.kind}"
    return backend_of(settings).mismatch(vg, lv, settings)
