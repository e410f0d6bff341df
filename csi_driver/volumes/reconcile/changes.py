"""Making the changes that `plan` finds due. The loop does this, as does a call before it allocates."""

import logging
from typing import assert_never

from csi_driver.errors import ProgramFailed, WrongState
from csi_driver.lvm import activation, commands
from csi_driver.lvm.model import VolumeGroup
from csi_driver.volumes.backends import thin_pools
from csi_driver.volumes.jobs import unwiped
from csi_driver.volumes.reconcile import plan
from csi_driver.volumes.reconcile.reading import changes_due
from csi_driver.volumes.state import records, writing
from csi_driver.volumes.state.group import Group
from csi_driver.volumes.state.inventory import Inventory
from csi_driver.volumes.state.store import Store

log = logging.getLogger(__name__)


def reconcile(store: Store, group: Group) -> Inventory | None:
    """With the group locked. Returns the group as it then is."""
    inventory = group.cache.read()
    due = list(changes_due(store, group, inventory))
    for kind in plan.ORDER:
        if inventory and (batch := [change for change in due if isinstance(change, kind)]):
            for change in batch:
                _make(store, group, inventory.vg, change)
            inventory = group.cache.read()
            due = list(changes_due(store, group, inventory))
    return inventory


def _make(store: Store, group: Group, vg: VolumeGroup, change: plan.Change) -> None:
    match change:
        case plan.RemoveHalfBuilt(volume):
            log.info("removing %s, which was left half built", volume.lv.full_name)
            writing.remove(group, volume)
        case plan.ReserveUnwiped(bearer, listed):
            unwiped.reserve(store, group, bearer, listed)
        case plan.CreatePool(absent):
            thin_pools.create(group, vg, absent)
        case plan.ActivatePool(pool):
            try:
                activation.activate(vg, pool)
            except (ProgramFailed, WrongState) as error:
                log.warning("cannot activate thin pool %s: %s", pool.full_name, error)
        case plan.RecordLegs(name, assignment):
            commands.retag_group(
                vg, records.sharing_tags(name, vg.tags), {records.sharing_tag(name, assignment)}
            )
        case _:
            assert_never(change)
