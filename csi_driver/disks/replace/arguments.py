"""From what an operator typed to a proposal."""

import glob
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from csi_driver.disks.discovery import scan
from csi_driver.disks.discovery.matcher import Matcher
from csi_driver.disks.discovery.plan import NewDisk
from csi_driver.disks.replace import disk_names, validate
from csi_driver.disks.replace.disk_names import Named
from csi_driver.disks.replace.step import title_of
from csi_driver.disks.replace.validate import Proposal
from csi_driver.errors import InvalidRequest, NotFound, WrongState
from csi_driver.host import devices
from csi_driver.lvm import LogicalVolume, usage
from csi_driver.metadata import Action
from csi_driver.metadata.orders import key_of
from csi_driver.node import Group, Inventory, Node
from csi_driver.volumes import volume_names as volume_names

_NOT_ASKED_FOR = {
    "lose": "has not lost its last copy with this disk",
    "move": "is no foreign volume that can be moved off this disk",
}


@dataclass(frozen=True)
class Request:
    action: Action
    disk: str
    config: Path | None
    as_json: bool
    apply: bool
    no_wait: bool
    new: str | None = None
    lose: tuple[str, ...] = ()
    move: tuple[str, ...] = ()
    cancel: bool = False
    stale: bool = False


def find_disk(inventories: Mapping[Group, Inventory], request: Request) -> Named:
    new = next((each for pair in inventories.items() if (each := _member(*pair, request.new))), None)
    try:
        return disk_names.find(request.disk, inventories, other_than=new.uuid if new else "")
    except NotFound:
        if new and new.goes_by(request.disk.strip()):
            raise InvalidRequest("DISK and NEW are the same disk") from None
        raise


def _member(group: Group, inventory: Inventory, name: str | None) -> Named | None:
    here = (each for each in disk_names.members(group, inventory) if inventory.vg.disks[each.uuid].is_here)
    return next((each for each in here if name is not None and each.goes_by(disk_names.tidied(name))), None)


def propose(node: Node, inventory: Inventory, disk: Named, request: Request) -> Proposal | None:
    """None if it has been done already."""
    group, vg = disk.group, inventory.vg
    earlier, former = inventory.tags.leaving.get(disk.uuid), inventory.tags.former.get(disk.uuid)
    member = _member(group, inventory, request.new)
    if is_taken_as_it_is(inventory, disk, request):
        restored = {disk.uuid: replace(vg.disks[disk.uuid], missing=False)}
        inventory = Inventory(replace(vg, disks=vg.disks | restored), inventory)
        order = validate.order_for(group, inventory, disk.uuid, Action.REJOIN)
        return validate.draft(group, inventory, order)
    if former and not earlier and disk.uuid not in vg.disks:
        if (former.action, former.onto) == (request.action, member.uuid if member else request.new or ""):
            return None
        if former.action is not Action.FORGET or request.action is Action.REJOIN:
            is_unnamed = request.disk.strip() == disk_names.MISSING
            name = "the disk that was last missing" if is_unnamed else request.disk
            raise InvalidRequest(f"{name} is no longer in group {vg.name}: {former.description}")
    onto, newcomer = "", None
    if member:
        onto = member.uuid
        if not (earlier and earlier.onto == onto):
            _require_unused(inventory, member)
    elif request.new is not None:
        onto, newcomer = _blank(node, disk, disk_names.tidied(request.new))
    order = validate.order_for(group, inventory, disk.uuid, request.action, onto)
    bare = validate.draft(group, inventory, order, newcomer)
    lose = _named(inventory, bare, "lose", request.lose, repeated=earlier is not None)
    move = _named(inventory, bare, "move", request.move, repeated=earlier is not None)
    if busy := [title_of(inventory, lv) for lv in lose if not lv.is_thin_pool and usage.in_use([lv])]:
        raise WrongState(f"{', '.join(busy)} is in use. Stop its users first")
    order = replace(order, lose=order.lose.union(map(key_of, lose)), move=order.move.union(map(key_of, move)))
    return validate.check(group, validate.draft(group, inventory, order, newcomer) if lose or move else bare)


def is_taken_as_it_is(inventory: Inventory, disk: Named, request: Request) -> bool:
    """The command itself then takes the disk back."""
    there = inventory.vg.disks.get(disk.uuid)
    return bool(request.stale and there and there.is_here)


def _require_unused(inventory: Inventory, new: Named) -> None:
    vg, disk = inventory.vg, inventory.vg.disks[new.uuid]
    given = inventory.tags.leaving.values()
    if disk.missing or any(new.uuid in (order.disk, order.onto) for order in given):
        raise InvalidRequest(f"NEW, {new.path}, is not free for this: see `headroom disks`")
    if sum(run.length for run in disk.free) < disk.extents:
        raise InvalidRequest(f"NEW, {new.path}, is in group {vg.name} and not empty. See `headroom drain`")


def _blank(node: Node, disk: Named, path: str) -> tuple[str, NewDisk]:
    if devices.number_of(path) is None:
        raise InvalidRequest(f"NEW, {path!r}, is not a block device")
    found = scan.plan_for(disk.group, Matcher(node, disk.group, [glob.escape(path)]), disk.uuid)
    if reason := next(iter(found.refused.values()), None):
        raise InvalidRequest(f"NEW, {path}, cannot be used: {reason}")
    if found.obstacle or not found.due:
        why = ". ".join(found.obstacle or ["it has gone"])
        raise WrongState(f"group {disk.group.name} cannot take {path}: {why}")
    return validate.label_for(found.survey, found.due[0]), found.due[0]


def _named(
    inventory: Inventory, bare: Proposal, option: str, names: tuple[str, ...], repeated: bool
) -> list[LogicalVolume]:
    """Only what the plan itself has asked about. If the command is repeated, some may be gone already."""
    asked = {
        each.name.partition(".")[0] if each.name in inventory.volumes else each.name
        for each in bare.plan.left
        if each.option == option
    }
    allowed = bare.order.lose if option == "lose" else bare.order.move
    found = []
    for name in names:
        lv = _volume(inventory, name)
        if lv is None and not repeated:
            raise NotFound(f"--{option}: {name[:200]!r} is no volume of group {inventory.vg.name}")
        if lv and lv.name not in asked and key_of(lv) not in allowed:
            raise InvalidRequest(f"--{option}: {name} {_NOT_ASKED_FOR[option]}. Nothing was changed")
        found += [lv] if lv else []
    return found


def _volume(inventory: Inventory, name: str) -> LogicalVolume | None:
    if volume := inventory.volumes.get(name):
        return volume.lv
    lvs = [lv for lv in inventory.vg.volumes.values() if volume_names.is_called(lv, name)]
    ours = volume_names.matches(name, [inventory])
    if lvs and any(volume.lv is not lvs[0] for volume in ours):
        raise InvalidRequest(f"{name!r} could be {lvs[0].full_name} or {ours[0].id}")
    return lvs[0] if lvs else volume_names.only(name, ours).lv if ours else None
