"""Completing the repairs of arrays in which LVM was cut off between its two commits."""

import logging
import threading
from collections.abc import Iterator

from csi_driver.classes.thin import own_pools
from csi_driver.disks.holders import array_of_remnant
from csi_driver.disks.replace import rebuild
from csi_driver.engine.step import Activity, Task
from csi_driver.lvm.changes import repair
from csi_driver.lvm.model import LogicalVolume, Part
from csi_driver.metadata import orders
from csi_driver.node.group import Group
from csi_driver.node.inventory import Inventory
from csi_driver.node.node import Node

log = logging.getLogger(__name__)


def next_of(inventory: Inventory) -> tuple[LogicalVolume, Part] | None:
    """LVM takes metadata as text only for a group that has all its disks."""
    vg = inventory.vg
    cut_off = [(lv, part) for lv in vg.volumes.values() for part in lv.parts if part.misnamed]
    if not cut_off or not vg.writable or vg.missing_disks:
        return None
    ours = {vg.holder_of(volume.lv).name for volume in inventory.volumes.values()}
    named = {key for order in orders.read(vg.tags).values() for key in order.move}
    waiting = {array_of_remnant(lv) or (lv.is_classic_snapshot and lv.origin) for lv in vg.volumes.values()}
    return next(
        (
            (lv, part)
            for lv, part in cut_off
            if lv.name in ours or own_pools.is_ours(lv) or orders.key_of(lv) in named
            if part.name not in waiting
        ),
        None,
    )


def due(inventory: Inventory, activity: Activity) -> Iterator[Task]:
    key = f"a cut-off repair in group {inventory.vg.name}"
    if key not in activity.running and next_of(inventory):
        yield Task(key, key, blocked=key in activity.paused)


def run(node: Node, group: Group, _: str, stop: threading.Event) -> bool:
    with group.lock.held():
        inventory = group.cache.require()
        if found := next_of(inventory):
            lv, part = found
            log.info("completing the repair of %s/%s, which was cut off", group.name, part.name)
            rebuild.started(inventory.vg, lv, part.name, refreshing=True)
            repair.complete_rebuild(inventory.vg, part)
            group.cache.catch_up()
    return True
