"""How far the work on a group's disks has come. Nothing here changes anything."""

from dataclasses import dataclass

from csi_driver.disks.replace import planner
from csi_driver.disks.replace.arrays import observe
from csi_driver.disks.replace.planner import Plan
from csi_driver.disks.replace.rebuild import AwaitSync
from csi_driver.disks.replace.step import LegStep
from csi_driver.metadata import Order
from csi_driver.node import Group, Inventory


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
    plan: Plan


def status_of(group: Group, inventory: Inventory) -> Status | None:
    vg = inventory.vg
    if not (given := inventory.tags.orders):
        return None
    plan, stuck = planner.plan(inventory, group.classes, observe(vg)), inventory.tags.stuck
    holders = {part.name: lv.name for lv in vg.volumes.values() for part in lv.parts}
    volumes = {each.holder: "left" for each in plan.left if each.holder in vg.volumes}
    for step in plan.steps:
        if isinstance(step, LegStep) and step.lv:
            volumes.setdefault(step.lv.name, step.action)
        elif isinstance(step, AwaitSync) and step.part in holders:
            volumes.setdefault(holders[step.part], "rebuild")
    trouble = stuck or "; ".join(map(str, plan.left))
    remaining = sum(step.bytes_left(inventory) for step in plan.steps)
    return Status(tuple(given.values()), remaining, volumes, bool(plan.steps) and not stuck, trouble, plan)
