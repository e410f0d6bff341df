"""How far the work on a group's disks, and its scrubs, have come. Nothing here changes anything."""

from dataclasses import dataclass

from csi_driver.capacity.extents import per_disk
from csi_driver.disks.replace import planner, steps
from csi_driver.disks.replace.observed import observe
from csi_driver.host import targets
from csi_driver.lvm.model import LogicalVolume, VolumeGroup, device_name
from csi_driver.metadata import orders
from csi_driver.metadata.orders import Order
from csi_driver.node.group import Group
from csi_driver.node.inventory import Inventory


@dataclass(frozen=True)
class Status:
    orders: tuple[Order, ...]
    # Still to be rebuilt, moved and wiped.
    remaining_bytes: int
    # By the name of a logical volume or thin pool: `rebuild`, `move`, or `left` if it waits for an operator.
    volumes: dict[str, str]
    # False if only an operator can make it go on.
    working: bool
    # Why it cannot go on, or cannot end.
    trouble: str
    plan: steps.Plan


def status_of(group: Group, inventory: Inventory) -> Status | None:
    vg = inventory.vg
    if not (given := orders.read(vg.tags)):
        return None
    plan, stuck = planner.plan(inventory, group.classes, observe(vg)), orders.read_stuck(vg.tags)
    holders = {part.name: lv.name for lv in vg.volumes.values() for part in lv.parts}
    volumes = {each.holder: "left" for each in plan.left if each.holder in vg.volumes}
    for step in plan.steps:
        if isinstance(step, steps.Move | steps.Rebuild) and step.lv:
            volumes.setdefault(step.lv.name, "move" if isinstance(step, steps.Move) else "rebuild")
        elif isinstance(step, steps.AwaitSync) and step.part in holders:
            volumes.setdefault(holders[step.part], "rebuild")
    trouble = stuck or "; ".join(map(str, plan.left))
    remaining = sum(bytes_of(inventory, step) for step in plan.steps)
    return Status(tuple(given.values()), remaining, volumes, bool(plan.steps) and not stuck, trouble, plan)


def bytes_of(inventory: Inventory, step: steps.Step) -> int:
    """What the step has still to write."""
    vg = inventory.vg
    match step:
        case steps.Move(target=runs) | steps.Rebuild(target=runs) | steps.WipeDisk(runs=runs):
            return per_disk(runs).total() * vg.extent_bytes
        case steps.AwaitRemoval(lv):
            wiped = (
                each.record.wiped_bytes for each in inventory.volumes.values() if each.lv.name == lv.name
            )
            return lv.size_bytes - sum(wiped)
        case steps.AwaitSync(name):
            return _unsynced_bytes(vg, {name})
        case steps.Rejoin(order):
            parts = (part for lv in vg.volumes.values() for part in lv.parts)
            return _unsynced_bytes(vg, {part.name for part in parts if order.disk in part.disks})
    return 0


def _unsynced_bytes(vg: VolumeGroup, names: set[str]) -> int:
    total = 0.0
    for part in (part for lv in vg.volumes.values() for part in lv.parts if part.name in names):
        if part.is_raid and (array := targets.raid(device_name(vg.name, part.name))) and array.syncing:
            extents = max(per_disk(leg).total() for leg in part.legs)
            total += extents * vg.extent_bytes * (1 - array.sync_percent / 100)
    return round(total)


def scrub_percent(vg: VolumeGroup, lv: LogicalVolume) -> float | None:
    """None unless a scrub of the volume, or of its pool, is running."""
    for part in vg.holder_of(lv).parts:
        array = targets.raid(device_name(vg.name, part.name)) if part.is_raid else None
        if array and array.action == "check":
            return array.sync_percent
    return None
