"""The disks of each group, and those that a group's patterns match. Nothing here changes anything."""

from collections.abc import Iterator

import msgspec

from csi_driver.classes.disks import disks_of, extra_partitions, why_left_out
from csi_driver.diagnostics.overview import Row
from csi_driver.disks.discovery import members
from csi_driver.disks.discovery.blank import Match
from csi_driver.disks.discovery.matcher import Matcher, unmatched
from csi_driver.disks.discovery.plan import Obstacle, Selection
from csi_driver.disks.discovery.scan import plan_for
from csi_driver.disks.replace import disk_names, progress
from csi_driver.errors import HeadroomError
from csi_driver.host import devices, serials
from csi_driver.lvm import VolumeGroup, advice, unwritable
from csi_driver.metadata import Order, group_tags, orders
from csi_driver.node import Group, Inventory, Node
from csi_driver.node.ownership import NotOurs
from csi_driver.volumes.volume_names import claim_of


class DiskEntry(Row):
    volume_group: str
    # A missing disk has its UUID here.
    path: str
    # `ok`, `unused`, `missing`, `returned` or `leaving` in the group; `blank`, `waiting`, `standby`, `former`
    # or `refused` outside it.
    state: str
    reason: str | None = None
    uuid: str | None = None
    last_path: str | None = None
    serials: list[str] = msgspec.field(default_factory=list)
    size: int | None = None
    used: int | None = None
    # Headroom's by their IDs, and others by their names.
    volumes: list[str] = msgspec.field(default_factory=list)
    # As NAMESPACE/NAME, by the IDs of those that were made for a claim.
    claims: dict[str, str] = msgspec.field(default_factory=dict)


class GroupEntry(Row):
    volume_group: str
    present: bool
    # Its patterns that match no block device.
    unmatched: list[str]
    # Why it is not here, or takes no disk.
    note: str | None = None
    advice: str | None = None


class Listing(Row):
    disks: list[DiskEntry]
    groups: list[GroupEntry]


def listing(node: Node) -> Listing:
    result = Listing(disks=[], groups=[])
    # All are read first, since one group's patterns may match another's disks.
    reads = {group: _read(group) for group in node.groups.values()}
    for group, read in reads.items():
        inventory = read if isinstance(read, Inventory) else None
        plan = plan_of(node, group) if group.patterns and not isinstance(read, Obstacle) else None
        note = (
            read if isinstance(read, Obstacle) else _work(group, inventory) or _note(group, plan, inventory)
        )
        if inventory:
            inside = (_member(inventory, named) for named in disk_names.members(group, inventory))
            result.disks += sorted(inside, key=lambda entry: entry.path)
        left = list(_former(inventory)) if inventory else []
        result.disks += left
        if plan:
            result.disks += () if inventory else _away(plan)
            result.disks += list(_outside(plan, left, result.disks))
        if group.settings.standby and inventory:
            result.disks += list(_outside(standby_plan(node, group), left, result.disks))
        entry = GroupEntry(volume_group=group.name, present=inventory is not None, unmatched=unmatched(group))
        entry.note, entry.advice = note or (None, None)
        result.groups.append(entry)
    return result


def plan_of(node: Node, group: Group) -> Selection:
    """What a driver would do about a listed group now."""
    return plan_for(group, Matcher(node, group))


def standby_plan(node: Node, group: Group) -> Selection:
    """Which of the standby disks could replace one."""
    return plan_for(group, Matcher(node, group, group.settings.standby), orders.UNKNOWN_DISK)


def learn_why_absent(node: Node) -> None:
    """For the classes' notes, in a process that does not serve."""
    for group in node.groups.values():
        if group.patterns and group.cache.read() is None:
            group.why_absent = plan_of(node, group).absence.message


def _read(group: Group) -> Inventory | Obstacle | None:
    try:
        return group.cache.read()
    except NotOurs as error:
        return Obstacle(str(error), advice.FOR_SHARED_DISKS)
    except HeadroomError as error:
        return Obstacle(f"it cannot be read: {error}", "See `headroom check`.")


def _work(group: Group, inventory: Inventory | None) -> Obstacle | None:
    status = inventory and progress.status_of(group, inventory)
    if status and status.trouble:
        return Obstacle(f"the work on its disks waits: {status.trouble}", "Then repeat the command.")
    if status:
        message = f"the work on its disks has {status.remaining_bytes} bytes to go"
        return Obstacle(message, "Repeat the command to follow it.")
    return None


def _former(inventory: Inventory) -> Iterator[DiskEntry]:
    vg = inventory.vg
    known = {uuid: each for uuid, each in group_tags.of(vg).former.items() if uuid not in vg.disks}
    for uuid, device in disk_names.find_former(known).items():
        yield DiskEntry(
            volume_group=vg.name,
            path=device.path,
            state="former",
            reason=known[uuid].description,
            uuid=uuid,
            serials=serials.of_device(str(device.node)),
            size=device.size_bytes,
        )


def _note(group: Group, plan: Selection | None, inventory: Inventory | None) -> Obstacle | None:
    if inventory:
        return plan.obstacle if plan and plan.fit else None
    if plan:
        return Obstacle(f"it is not on this node: {plan.absence.message}", plan.absence.advice)
    if group.record.served():
        return Obstacle(
            "it is not on this node: every disk of it is missing", advice.for_lost_group(group.name)
        )
    return Obstacle("it is not on this node", "See `headroom check`.")


def _doing(vg: VolumeGroup, order: Order) -> str:
    if order.onto in vg.disks:
        return f"it is being replaced with {devices.printable(vg.disks[order.onto].name)}"
    return f"it is being {order.action.participle}"


def _member(inventory: Inventory, named: disk_names.Named) -> DiskEntry:
    group, vg, disk = named.group, inventory.vg, inventory.vg.disks[named.uuid]
    names = {lv.name: lv.name for lv in vg.volumes.values() if disk.uuid in vg.disks_under(lv)}
    names |= {volume.lv.name: id_ for id_, volume in inventory.volumes.items() if volume.lv.name in names}
    state, reason = "ok", None
    order = group_tags.of(vg).leaving.get(disk.uuid)
    if disk.missing and disk.is_here and not order:
        state, reason = "returned", f"it needs `headroom rejoin {disk.path}`"
    elif disk.missing or order:
        state, reason = "leaving" if disk.is_here else "missing", _doing(vg, order) if order else None
    elif not disk.allocatable:
        state, reason = "unused", "LVM may not allocate on it"
    elif not any(disk.uuid in disks_of(vg, settings) for settings in group.classes.values()):
        tags = sorted({settings.disk_tag or "" for settings in group.classes.values()})
        state, reason = "unused", f"no class uses it, as it lacks the tag {' or '.join(tags)}"
        if any(disk in extra_partitions(vg, settings) for settings in group.classes.values()):
            reason = why_left_out([disk.name])
    if unused := unused_room(group, vg, disk.uuid):
        reason = "; ".join(filter(None, (reason, f"{unused.message}. {unused.advice}")))
    if any(mark.uuid == disk.uuid for mark in unwritable.marks(vg.name)):
        reason = "; ".join(filter(None, ("it can be read, but refuses writes", reason)))
    return DiskEntry(
        volume_group=group.name,
        path=devices.printable(disk.name),
        state=state,
        reason=reason,
        uuid=disk.uuid,
        last_path=None if disk.is_here else devices.printable(named.path) or None,
        serials=list(named.serials),
        size=disk.size_bytes or None,
        used=(disk.extents - sum(run.length for run in disk.free)) * vg.extent_bytes,
        volumes=sorted(names.values()),
        claims={
            id_: claim
            for id_, each in inventory.volumes.items()
            if each.lv.name in names and (claim := claim_of(each))
        },
    )


def unused_room(group: Group, vg: VolumeGroup, uuid: str) -> Obstacle | None:
    if not (unused := members.unused_bytes(vg, uuid)):
        return None
    message = f"its device has {unused} bytes that the group does not use"
    if group.patterns and uuid in members.enlarged(group, vg):
        return Obstacle(message, "The driver will use them once it runs, and the group has all of its disks.")
    return Obstacle(message, f"If they hold nothing, run `pvresize {vg.disks[uuid].path}`.")


def _away(plan: Selection) -> Iterator[DiskEntry]:
    known = plan.survey.known
    for uuid, path in known.disks.items() if known.uuid else ():
        yield DiskEntry(
            volume_group=plan.survey.name, path=uuid, state="missing", uuid=uuid, last_path=path or None
        )


def _is_listed_as_missing(match: Match, listed: list[DiskEntry]) -> bool:
    """A disk that cannot be read has no label to know it by. A blank one in its place is another disk."""
    device = match.device
    has_volumes = any(holder.kind == "volume" for holder in device.holders)
    if device.size_bytes and not has_volumes and not (match.contents and match.contents.error):
        return False
    own = set(serials.of_device(str(device.node)))
    return any(
        own == set(each.serials)
        if own and each.serials
        else devices.number_of(each.last_path or "") == device.number
        for each in listed
        if each.state == "missing"
    )


def _outside(plan: Selection, listed: list[DiskEntry], everything: list[DiskEntry]) -> Iterator[DiskEntry]:
    vg = plan.survey.vg
    worn = {mark.uuid for mark in unwritable.marks(vg.name) if mark.uuid in vg.disks} if vg else set()
    for match in (each for each in plan.survey.matches if each.label not in worn):
        if any(devices.number_of(each.path) == match.device.number for each in listed):
            continue
        if _is_listed_as_missing(match, everything):
            continue
        if match in plan.refused:
            state, reason = "refused", plan.refused[match]
        elif plan.survey.replacing:
            state, reason = "standby", "it is kept for a repair"
        elif plan.obstacle:
            state, reason = "waiting", "it is blank, but the group takes no disk now"
        else:
            state, reason = "blank", "the driver will take it"
        yield DiskEntry(
            volume_group=plan.survey.name,
            path=match.device.path,
            state=state,
            reason=reason,
            serials=serials.of_device(str(match.device.node)),
            size=match.device.size_bytes,
        )
