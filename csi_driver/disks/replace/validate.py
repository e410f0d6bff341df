"""Checking an order before it is given: it is planned as a whole, on the group as it would be with it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from csi_driver.classes import shares
from csi_driver.classes.disks import is_redundant
from csi_driver.disks.discovery import blank
from csi_driver.disks.discovery.plan import NewDisk, Survey
from csi_driver.disks.replace import disk_names, opening, planner
from csi_driver.disks.replace.arrays import observe
from csi_driver.disks.replace.move import Move
from csi_driver.disks.replace.planner import Plan
from csi_driver.errors import InvalidRequest, WrongState
from csi_driver.host import kernel
from csi_driver.lvm import VolumeGroup, advice, redundancy
from csi_driver.metadata import Action, GroupTags, Order
from csi_driver.node import Group, Inventory


class Refused(WrongState):
    """The order cannot be carried out, so none of it is."""


@dataclass(frozen=True)
class Proposal:
    order: Order
    # The new disk, if it is not yet in the group.
    newcomer: NewDisk | None
    before: Inventory
    # The group with the order's tags and the new disk.
    ordered: Inventory
    # What is to be written.
    tags: GroupTags
    plan: Plan


def label_for(survey: Survey, newcomer: NewDisk) -> str:
    return newcomer.match.label or blank.uuid_for(survey.purpose)


def order_for(group: Group, inventory: Inventory, disk: str, action: Action, onto: str = "") -> Order:
    """With what an earlier order for the same disk has allowed."""
    vg, earlier = inventory.vg, inventory.tags.leaving.get(disk)
    if earlier and action is Action.FORGET and earlier.onto in vg.disks.keys() - vg.missing_disks:
        return earlier  # Its legs are rebuilt, or about to be.
    if earlier and (earlier.action, action) != (Action.FORGET, Action.REJOIN):
        return earlier if action is Action.REJOIN else replace(earlier, action=action, onto=onto)
    if member := vg.disks.get(disk):
        path = member.path if member.is_here else member.last_path or group.record.path_of(disk)
        tags = frozenset() if action is Action.REJOIN else member.tags
        return Order(disk, action, onto, path, disk_tags=tags)
    if former := inventory.tags.former.get(disk):
        tags = inventory.tags.inherited.get(disk, frozenset())
        return Order(disk, action, onto, former.path, disk_tags=tags)
    lacking = (each for each in inventory.volumes.values() if _lacks_a_leg(inventory, each.lv.name))
    classes = (group.classes.get(volume.record.class_name) for volume in lacking)
    tags = frozenset(each.disk_tag for each in classes if each and each.disk_tag)
    return Order(disk, action, onto, disk_tags=tags)


def _lacks_a_leg(inventory: Inventory, name: str) -> bool:
    holder = inventory.vg.holder_of(inventory.vg.volumes[name])
    return any(part.is_raid and not all(part.legs) for part in holder.parts)


def has_vacant_legs(inventory: Inventory) -> bool:
    return any(_lacks_a_leg(inventory, name) for name in inventory.vg.volumes)


def draft(group: Group, inventory: Inventory, order: Order, newcomer: NewDisk | None = None) -> Proposal:
    """Unchecked."""
    vg = inventory.vg
    given = [order]
    if order.action is not Action.REJOIN:
        # The new disk of an earlier order may have failed in its turn.
        onward = order.onto if order.action is Action.REPLACE else ""
        earlier = (each for each in inventory.tags.leaving.values() if each.onto == order.disk)
        given += [replace(each, action=order.action, onto=onward) for each in earlier]
    tags = replace(inventory.tags.with_orders(*given), stuck="")
    disks = vg.disks | ({order.onto: newcomer.as_disk(order.onto, vg)} if newcomer else {})
    ordered = Inventory(replace(vg, tags=tags.to_store(), disks=disks), inventory)
    plan = planner.plan(ordered, group.classes, observe(ordered.vg))
    return Proposal(order, newcomer, inventory, ordered, tags, plan)


def check(group: Group, proposal: Proposal) -> Proposal:
    order, vg, plan = proposal.order, proposal.before.vg, proposal.plan
    disk = vg.disks.get(order.disk)
    if not vg.writable:
        raise Refused(f"group {vg.name} is read-only")
    if order.action is Action.REJOIN:
        if not (disk and disk.is_here):
            raise Refused(f"{order.name} is not here")
        absent = {uuid for uuid, each in vg.disks.items() if not each.is_here}
        better = redundancy.better_copies(vg, disk.uuid, absent) if disk.missing else set()
        if newer := better or _newer_than(vg, disk.uuid):
            raise Refused(f"{disk.path} is not taken back: {opening.why_not_back(vg, newer)}")
        if redundancy.is_rival(vg, disk.uuid):
            raise Refused(f"{disk.path} is not taken back: {advice.for_rival_disks(vg, [disk.uuid])}")
        return proposal
    if order.action is Action.FORGET and disk and disk.is_here:
        raise InvalidRequest(f"{disk.path} is here. Use `headroom drain` or `headroom replace`")
    if rival := _coming_on_the_same_drive(group, proposal):
        raise Refused(f"{rival} is about to replace another disk, and is on the same drive")
    if all(each.missing and not each.is_here for each in plan.after.disks.values()):
        raise Refused(f"group {vg.name} would have no disk left")
    if reasons := [str(each) for each in plan.left if each.refuses] or _beyond_shares(group, proposal):
        raise Refused(_listed(reasons))
    if any(isinstance(step, Move) for step in plan.steps) and not kernel.has("dm-mirror"):
        raise Refused("moving needs the kernel module dm-mirror")
    return proposal


def _coming_on_the_same_drive(group: Group, proposal: Proposal) -> str | None:
    """The new disk of another order is in no plan until it has joined the group."""
    drive = proposal.newcomer and proposal.newcomer.match.device.drive
    if not drive or not any(map(is_redundant, group.classes.values())):
        return None
    coming = {order.onto for order in proposal.tags.leaving.values()} - {"", *proposal.ordered.vg.disks}
    return next((each.path for each in disk_names.find_former(coming).values() if each.drive == drive), None)


def _newer_than(vg: VolumeGroup, disk: str) -> set[str]:
    """The missing disks that have writes which this one is known to lack, and no other disk has."""
    states = (redundancy.examine(vg, lv) for lv in vg.volumes.values() if vg.missing_disks and not lv.is_thin)
    return {newer for state in states if disk in state.stale_disks for newer in state.missing_disks}


def _listed(reasons: Sequence[str], most: int = 5) -> str:
    more = f"; and {len(reasons) - most} more" * (len(reasons) > most)
    return f"it cannot be done, and nothing was changed. {'; '.join(reasons[:most])}{more}"


def _beyond_shares(group: Group, proposal: Proposal) -> list[str]:
    """A class that is already beyond its share may stay so. Nor is an order judged again when it is repeated,
    since the work itself takes extents out of the budgets for a while."""
    earlier = proposal.before.tags.leaving.get(proposal.order.disk)
    if earlier and (earlier.action, earlier.onto) == (proposal.order.action, proposal.order.onto):
        return []
    before = shares.division_of(proposal.before, group.classes)
    after = shares.division_of(Inventory(proposal.plan.after), group.classes)
    if before is None or after is None:
        return []
    pairs = {f"class {name}": (budget, after.by_class[name]) for name, budget in before.by_class.items()}
    pairs["the classes with no share"] = (before.rest, after.rest)
    return [
        f"{whose} would hold {new.excess * proposal.before.vg.extent_bytes} bytes more than the shares allow"
        for whose, (old, new) in pairs.items()
        if new.excess > old.excess
    ]
