"""Making the changes that `plan` finds due. The loop does this, as does a call before it allocates."""

import logging
from typing import assert_never

from csi_driver.errors import HeadroomError, Unavailable
from csi_driver.lvm import activation, commands
from csi_driver.lvm import pvmove as pvmoves
from csi_driver.lvm.model import VolumeGroup
from csi_driver.volumes.backends import thin_pools
from csi_driver.volumes.backends.pool_sites import Step
from csi_driver.volumes.jobs import shifting, unwiped
from csi_driver.volumes.reconcile import plan, pools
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
                _try(store, group, inventory.vg, change)
            inventory = group.cache.read()
            due = list(changes_due(store, group, inventory))
    if inventory:
        group.zeros.follow(inventory.vg)
    return inventory


def _try(store: Store, group: Group, vg: VolumeGroup, change: plan.Change) -> None:
    attempt = plan.attempt_at(change)
    try:
        _make(store, group, vg, change)
    except HeadroomError as error:
        if attempt is None:
            raise
        pause = store.jobs.timetable.note_failure(attempt)
        log.warning("cannot %s, and will try again in %g s: %s", attempt.what, pause, error)
        if isinstance(error, Unavailable):  # The next change would hang too.
            raise
    else:
        if attempt:
            store.jobs.timetable.note_success(attempt)


def _make(store: Store, group: Group, vg: VolumeGroup, change: plan.Change) -> None:
    match change:
        case plan.UndoPvmove(pvmove):
            log.info("undoing a move in group %s that was cut off", vg.name)
            shifting.undo(vg, pvmove)
        case plan.RemoveRemnants():
            pvmoves.remove_remnants(vg)
        case plan.FinishPiece():
            log.info("clearing up after a move in group %s that was cut off", vg.name)
            shifting.finish_piece(group)
        case plan.RemoveHalfBuilt(volume):
            log.info("removing %s, which was left half built", volume.lv.full_name)
            writing.remove(group, volume)
        case plan.RemoveLoosePart(part):
            log.info("removing %s, which was left by a thin pool that was half built", part.full_name)
            activation.remove(vg, part)
        case plan.ReserveUnwiped(bearer, listed):
            unwiped.reserve(store, group, bearer, listed)
        case plan.CreatePool(absent):
            thin_pools.create(group, vg, absent)
        case plan.BuildPool(name):
            pools.carry_out(group, name, Step.MAKE)
        case plan.ActivatePool(pool):
            activation.activate(vg, pool)
        case plan.GrowPool(name, step):
            pools.carry_out(group, name, step)
        case plan.RecordLegs(name, assignment):
            commands.retag_group(
                vg, records.sharing_tags(name, vg.tags), {records.sharing_tag(name, assignment)}
            )
        case _:
            assert_never(change)
