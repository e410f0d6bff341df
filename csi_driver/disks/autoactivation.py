"""Keeping the host from starting arrays at boot. It knows nothing of stale legs, and after it has run one
alone, the kernel copies that leg over the newer one.

New volumes have autoactivation off. This job turns it off for pools, and for volumes that were adopted or
made by version 0.2. It cannot wait until a leg drops out, since that leg's disk would not learn of it.
"""

import threading
from collections.abc import Iterator

from csi_driver.classes.thin import own_pools
from csi_driver.engine.step import Activity, Task
from csi_driver.lvm.changes import commands
from csi_driver.lvm.model import LogicalVolume
from csi_driver.metadata.states import State
from csi_driver.node.group import Group
from csi_driver.node.inventory import Inventory
from csi_driver.node.node import Node

# For the calls that wait for the lock.
_PAUSE_SECONDS = 0.05


def _next(inventory: Inventory) -> LogicalVolume | None:
    vg = inventory.vg
    if not vg.writable or vg.missing_disks or vg.pvmoves:
        return None
    pools = (lv for lv in inventory.foreign() if lv.is_thin_pool and own_pools.is_ours(lv))
    ours = (*pools, *(volume.lv for volume in inventory.where(State.READY)))
    return next((lv for lv in ours if lv.autoactivates and vg.is_on_raid(lv)), None)


def due(inventory: Inventory, activity: Activity) -> Iterator[Task]:
    key = f"autoactivation in group {inventory.vg.name}"
    if key not in activity.running and _next(inventory):
        yield Task(key, key, blocked=key in activity.paused)


def run(node: Node, group: Group, _: str, stop: threading.Event) -> bool:
    while not stop.is_set():
        with group.lock.held():
            if (lv := _next(group.cache.require())) is None:
                return True
            commands.set_autoactivation(lv, False)
        stop.wait(_PAUSE_SECONDS)
    return False
