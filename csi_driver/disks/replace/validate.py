"""Checking an order before it is given: it is planned as a whole, on the group as it would be with it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from csi_driver.classes import shares
from csi_driver.disks.discovery.plan import NewDisk, Survey
from csi_driver.disks.replace import opening, planner, steps
from csi_driver.disks.replace.observed import observe
from csi_driver.errors import InvalidRequest, WrongState
from csi_driver.host import kernel
from csi_driver.lvm import advice, labels, redundancy
from csi_driver.lvm.model import VolumeGroup
from csi_driver.metadata import orders
from csi_driver.metadata.orders import Action, Order
from csi_driver.node.group import Group
from csi_driver.node.inventory import Inventory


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
    plan: steps.Plan


def label_for(survey: Survey, newcomer: NewDisk) -> str:
    return newcomer.match.label or labels.uuid_for(survey.purpose)


def order_for(group: Group, inventory: Inventory, disk: str, action: Action, onto: str = "") -> Order:
    """With what an earlier order for the same disk has allowed."""
    vg, earlier = inventory.vg, orders.leaving(inventory.vg.tags).get(disk)
    if earlier and action is Action.FORGET and earlier.onto in vg.disks.keys() - vg.missing_disks:
        return earlier  # Its legs are rebuilt, or about to be.
    if earlier and (earlier.action, action) != (Action.FORGET, Action.REJOIN):
        return earlier if action is Action.REJOIN else replace(earlier, action=action, onto=onto)
    if member := vg.disks.get(disk):
        path = member.path if member.is_here else member.last_path or group.record.path_of(disk)
        return Order(
            disk, action, onto, path, disk_tags=frozenset() if action is Action.REJOIN else member.tags
        )
    if former := orders.read_former(vg.tags).get(disk):
        return Order(disk, action, onto, former.path, disk_tags=orders.read_inherited(vg.tags, disk))
    lacking = (each for each in inventory.volumes.values() if _lacks_a_leg(inventory, each.lv.name))
    classes = (group.classes.get(volume.record.class_name) for volume in lacking)
    return Order(
        disk, action, onto, disk_tags=frozenset(each.disk_tag for each in classes if each and each.disk_tag)
    )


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
        earlier = (each for each in orders.leaving(vg.tags).values() if each.onto == order.disk)
        given += [replace(each, action=order.action, onto=onward) for each in earlier]
    tags = vg.tags.difference(
        orders.stuck_tags(vg.tags), *(orders.tags_about(vg.tags, o.disk) for o in given)
    )
    tags = tags.union(*(each.tags() for each in given))
    disks = vg.disks | ({order.onto: newcomer.as_disk(order.onto, vg)} if newcomer else {})
    ordered = Inventory(replace(vg, tags=tags, disks=disks), inventory)
    return Proposal(
        order, newcomer, inventory, ordered, planner.plan(ordered, group.classes, observe(ordered.vg))
    )


def check(group: Group, proposal: Proposal) -> Proposal:
    order, vg, plan = proposal.order, proposal.before.vg, proposal.plan
    disk = vg.disks.get(order.disk)
    if not vg.writable:
        raise Refused(f"group {vg.name} is read-only")
    if order.action is Action.REJOIN:
        if not (disk and disk.is_here):
            raise Refused(f"{order.path or order.disk} is not here")
        absent = {uuid for uuid, each in vg.disks.items() if not each.is_here}
        if disk.missing and (better := redundancy.better_copies(vg, disk.uuid, absent)):
            raise Refused(f"{disk.path} is not taken back: {opening.why_not_back(vg, better)}")
        if newer := _newer_than(vg, disk.uuid):
            raise Refused(f"{disk.path} is not taken back: {opening.why_not_back(vg, newer)}")
        if redundancy.is_rival(vg, disk.uuid):
            raise Refused(f"{disk.path} is not taken back: {advice.for_rival_disks(vg, [disk.uuid])}")
        return proposal
    if order.action is Action.FORGET and disk and disk.is_here:
        raise InvalidRequest(f"{disk.path} is here. Use `headroom drain` or `headroom replace`")
    if all(each.missing and not each.is_here for each in plan.after.disks.values()):
        raise Refused(f"group {vg.name} would have no disk left")
    if reasons := [str(each) for each in plan.left if each.refuses] or _beyond_shares(group, proposal):
        raise Refused(_listed(reasons))
    if any(isinstance(step, steps.Move) for step in plan.steps) and not kernel.has("dm-mirror"):
        raise Refused("moving needs the kernel module dm-mirror")
    return proposal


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
    earlier = orders.leaving(proposal.before.vg.tags).get(proposal.order.disk)
    if earlier and (earlier.action, earlier.onto) == (proposal.order.action, proposal.order.onto):
        return []
    before, after = (
        shares.division_of(each, group.classes) for each in (proposal.before, Inventory(proposal.plan.after))
    )
    if before is None or after is None:
        return []
    pairs = {f"class {name}": (budget, after.by_class[name]) for name, budget in before.by_class.items()}
    pairs["the classes with no share"] = (before.rest, after.rest)
    return [
        f"{whose} would hold {new.excess * proposal.before.vg.extent_bytes} bytes more than the shares allow"
        for whose, (old, new) in pairs.items()
        if new.excess > old.excess
    ]
