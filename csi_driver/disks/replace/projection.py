"""While a disk is on its way out, figures and new volumes go by the group as it will be. So the total stands
still during the work, and nothing takes the extents that the work needs."""

from collections.abc import Mapping

from csi_driver.config import StorageClass
from csi_driver.disks.replace import planner
from csi_driver.disks.replace.steps import Plan
from csi_driver.metadata import orders
from csi_driver.node.inventory import Inventory


def has_leaving_disk(inventory: Inventory) -> bool:
    if "leaving" not in inventory.memo:
        inventory.memo["leaving"] = bool(orders.leaving(inventory.vg.tags))
    found: bool = inventory.memo["leaving"]
    return found


def projected(inventory: Inventory, classes: Mapping[str, StorageClass]) -> Inventory:
    return _projection(inventory, classes)[0] if has_leaving_disk(inventory) else inventory


def obstacle(inventory: Inventory, classes: Mapping[str, StorageClass]) -> str | None:
    """Why the extents that are free in the projection cannot be had yet."""
    return _projection(inventory, classes)[1].obstacle if has_leaving_disk(inventory) else None


def obstacle_ends_soon(inventory: Inventory, classes: Mapping[str, StorageClass]) -> bool:
    return _projection(inventory, classes)[1].obstacle_is_brief and not orders.stuck_tags(inventory.vg.tags)


def _projection(inventory: Inventory, classes: Mapping[str, StorageClass]) -> tuple[Inventory, Plan]:
    key = ("projection", tuple(classes.items()))
    if key not in inventory.memo:
        plan = planner.plan(inventory, classes)
        inventory.memo[key] = (Inventory(plan.after, inventory), plan)
    found: tuple[Inventory, Plan] = inventory.memo[key]
    return found
