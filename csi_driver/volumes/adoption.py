"""Taking an existing logical volume into a class, and giving it back. Its contents are only ever read.

A volume is ours only while its name matches its ID tag. So the tags go on first and come off last, and one
rename decides. The new name also keeps its former driver from finding it, and so from deleting it.
"""

from dataclasses import dataclass, replace

import msgspec

from csi_driver.capacity.figures import Figures
from csi_driver.capacity.layouts import layout_of
from csi_driver.config import StorageClass
from csi_driver.errors import InvalidRequest, NotFound, WrongState
from csi_driver.host import filesystems
from csi_driver.host.filesystems import FILESYSTEMS
from csi_driver.lvm import commands
from csi_driver.lvm.state import LogicalVolume
from csi_driver.volumes import attachments, ids, matching, records, wiping
from csi_driver.volumes.books import books_of
from csi_driver.volumes.group import Group
from csi_driver.volumes.inventory import Inventory, Volume
from csi_driver.volumes.records import RAW, Record, State
from csi_driver.volumes.store import Store


@dataclass(frozen=True)
class Wish:
    # GROUP/NAME.
    source: str
    class_name: str | None = None
    # A filesystem or RAW. None for whatever it holds.
    kind: str | None = None
    name: str = ""
    namespace: str = ""
    claim: str = ""


@dataclass(frozen=True)
class Plan:
    # With the record that it is to have. An empty `content` is not known until the volume is active.
    volume: Volume
    before: Figures
    after: Figures
    done: bool = False


def plan(store: Store, wish: Wish) -> Plan:
    group, inventory, name = _locate(store, wish.source)
    vg = inventory.vg
    if name not in vg.volumes and (adopted := _adopted_as(inventory, name)):
        settings = store.class_of(adopted)
        figures = books_of(inventory, adopted.record.class_name, settings).figures if settings else Figures()
        return Plan(adopted, figures, figures, done=True)
    lv = vg.volumes.get(name)
    if lv is None:
        raise NotFound(f"group {vg.name} has no logical volume {name!r}")
    _refuse_unfit(inventory, lv)
    class_name = matching.class_for(group, vg, lv, wish.class_name)
    settings, id_ = group.classes[class_name], ids.new_id(ids.Kind.VOLUME, store.node_label)
    content = _content(lv, wish.kind) if lv.active else wish.kind or ""
    record = Record(
        id=id_,
        state=State.READY,
        class_name=class_name,
        layout=layout_of(settings.layout).name,
        wipe=settings.wipe,
        name=wish.name or f"adopted-{ids.lv_name_of(id_).removeprefix('vol_')}",
        access=content,
        content=content,
        # So that staging leaves the size of its filesystem alone.
        filled_bytes=lv.size_bytes,
        claim=wish.claim,
        namespace=wish.namespace,
        adopted=lv.name,
    )
    if store.named(ids.Kind.VOLUME, record.name):
        raise WrongState(f"a volume named {record.name!r} exists on this node")
    ours = replace(lv, name=ids.lv_name_of(id_), tags=record.tags())
    others = {other: each for other, each in vg.volumes.items() if other != lv.name}
    after = Inventory(replace(vg, volumes=others | {ours.name: ours}))
    _refuse_over_limits(after, class_name, settings)
    now, then = (books_of(each, class_name, settings).figures for each in (inventory, after))
    return Plan(Volume(record, lv, vg), now, then)


def adopt(store: Store, planned: Plan) -> Volume:
    record, lv, _ = planned.volume
    if planned.done:
        return planned.volume
    if lv.active is False:
        commands.activate(lv)
        content = _content(lv, record.content or None)
    else:
        content = record.content or RAW
    record = msgspec.structs.replace(record, content=content, access=content)
    commands.retag(lv, records.own_tags(lv.tags), record.tags())
    commands.rename(lv, ids.lv_name_of(record.id))
    return store.get(record.id, ids.Kind.VOLUME)


def plan_undo(store: Store, source: str) -> tuple[LogicalVolume, str]:
    """The logical volume of this ID or former GROUP/NAME, and the name that it is to have again."""
    if ids.kind_of(source):
        found = [group.read(report=True) for group in store.groups.values()]
        inventory = next((each for each in found if each and source in each.volumes), None)
        volume = inventory.volumes[source] if inventory else None
        left = [lv for each in found if each for lv in each.foreign() if records.id_tag(source) in lv.tags]
    else:
        _, inventory, name = _locate(store, source)
        volume, left = _adopted_as(inventory, name), [lv for lv in inventory.foreign() if lv.name == name]
    if inventory is None or volume is None:
        # An undo that was cut short has left only tags.
        for lv in left:
            if records.adopted_tag(lv.name) in lv.tags:
                return lv, lv.name
        raise NotFound(f"no volume on this node was adopted as {source!r}")
    former = volume.record.adopted
    if not former:
        raise WrongState(f"{volume.id} was made by Headroom, and not adopted")
    if volume.record.state is not State.READY:
        raise WrongState(f"{volume.id} has been deleted")
    if volume.lv.is_open or attachments.mounts_of(volume.id) or wiping.is_read(store, volume.id):
        raise WrongState(f"{volume.id} is in use: unmount it, and let copies of it end")
    if former in inventory.vg.volumes:
        raise WrongState(f"group {volume.vg.name} has another logical volume named {former}")
    return volume.lv, former


def undo(lv: LogicalVolume, former: str) -> None:
    if lv.name != former:
        commands.rename(lv, former)
    commands.retag(replace(lv, name=former), records.own_tags(lv.tags), set())


def _locate(store: Store, source: str) -> tuple[Group, Inventory, str]:
    group_name, _, name = source.removeprefix("/dev/").partition("/")
    if not name:
        raise InvalidRequest(f"{source!r} is not GROUP/NAME, as `lvs -o lv_full_name` prints it")
    group = store.groups.get(group_name)
    if group is None:
        raise NotFound(
            f"no class is on group {group_name!r}; the configuration has {', '.join(store.groups)}"
        )
    # A name must be free in every group.
    inventories = {each.name: each.read(report=True) for each in store.groups.values()}
    if (inventory := inventories[group_name]) is None:
        raise NotFound(f"volume group {group_name} is not on this node")
    return group, inventory, name


def _adopted_as(inventory: Inventory, name: str) -> Volume | None:
    found = [v for v in inventory.volumes.values() if v.record.adopted == name and not v.record.deleted]
    if len(found) > 1:
        raise WrongState(
            f"several volumes had the name {name}; name one by its ID: {', '.join(v.id for v in found)}"
        )
    return found[0] if found else None


def _refuse_unfit(inventory: Inventory, lv: LogicalVolume) -> None:
    snapshots = [other.name for other in inventory.vg.volumes.values() if other.origin == lv.name]
    for unfit, why in (
        (lv not in inventory.foreign() or lv.name in inventory.unreadable, "it is Headroom's already"),
        (lv.is_open, "it is in use. Stop its workload and unmount it"),
        (inventory.vg.missing_disks, "its group is missing a disk"),
        (not lv.writable, "it is read-only"),
        (lv.origin and not lv.is_thin, "it is a classic snapshot"),
        (snapshots and not lv.is_thin, f"it has the snapshot {', '.join(snapshots)}"),
    ):
        if unfit:
            raise WrongState(f"{lv.full_name} cannot be adopted: {why}")


def _refuse_over_limits(after: Inventory, name: str, settings: StorageClass) -> None:
    sizes = [
        v.size_bytes for v in after.volumes.values() if v.record.class_name == name and not v.record.serves
    ]
    if len(sizes) > settings.max_volumes:
        raise WrongState(f"class {name} has reached its limit of {settings.max_volumes} volumes")
    if settings.quota is not None and sum(sizes) > settings.quota:
        raise WrongState(f"class {name} would hold {sum(sizes)} bytes, above its quota of {settings.quota}")


def _content(lv: LogicalVolume, wanted: str | None) -> str:
    """Never BLANK, so an adopted volume is never formatted."""
    found = None if wanted == RAW else filesystems.probe(commands.open_device(lv).path)
    if wanted not in (None, RAW, found):
        raise WrongState(f"{lv.full_name} holds {found or 'no filesystem that can be found'}, not {wanted}")
    if wanted is None and found not in FILESYSTEMS:
        raise WrongState(
            f"{lv.full_name} holds {found or 'no filesystem that can be found'}, "
            f"and Headroom mounts {', '.join(FILESYSTEMS)}. For a raw block volume, say --as block"
        )
    return found or RAW
