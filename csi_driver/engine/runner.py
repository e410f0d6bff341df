"""Making the changes that `plan` finds due. The loop does this, as does a call before it allocates."""

import logging
from typing import assert_never

from csi_driver import writer
from csi_driver.classes.thin import pool_steps, sized_pools
from csi_driver.classes.thin.pool_sites import Step
from csi_driver.disks.replace import move
from csi_driver.errors import HeadroomError, Unavailable
from csi_driver.lvm.changes import activation, commands
from csi_driver.lvm.changes import pvmove as pvmoves
from csi_driver.lvm.model import VolumeGroup
from csi_driver.metadata import volume_tags
from csi_driver.node.group import Group
from csi_driver.node.inventory import Inventory
from csi_driver.node.node import Node
from csi_driver.volumes.wipe import unwiped
from csi_driver.work import plan
from csi_driver.work.activity import changes_due

log = logging.getLogger(__name__)


def reconcile(node: Node, group: Group) -> Inventory | None:
    """With the group locked. Returns the group as it then is."""
    inventory = group.cache.read()
    due = list(changes_due(node, group, inventory))
    for kind in plan.ORDER:
        if inventory and (batch := [change for change in due if isinstance(change, kind)]):
            for change in batch:
                _try(node, group, inventory.vg, change)
            inventory = group.cache.read()
            due = list(changes_due(node, group, inventory))
    if inventory:
        group.zeros.follow(inventory.vg)
    return inventory


def _try(node: Node, group: Group, vg: VolumeGroup, change: plan.Change) -> None:
    attempt = plan.attempt_at(change)
    try:
        _make(node, group, vg, change)
    except HeadroomError as error:
        if attempt is None:
            raise
        pause = node.jobs.timetable.note_failure(attempt)
        log.warning("cannot %s, and will try again in %g s: %s", attempt.what, pause, error)
        if isinstance(error, Unavailable):  # The next change would hang too.
            raise
    else:
        if attempt:
            node.jobs.timetable.note_success(attempt)


def _make(node: Node, group: Group, vg: VolumeGroup, change: plan.Change) -> None:
    match change:
        case plan.UndoPvmove(pvmove):
            log.info("undoing a move in group %s that was cut off", vg.name)
            move.undo(vg, pvmove)
        case plan.RemoveRemnants():
            pvmoves.remove_remnants(vg)
        case plan.FinishPiece():
            log.info("clearing up after a move in group %s that was cut off", vg.name)
            move.finish_piece(group)
        case plan.RemoveHalfBuilt(volume):
            log.info("removing %s, which was left half built", volume.lv.full_name)
            writer.remove(group, volume)
        case plan.RemoveLoosePart(part):
            log.info("removing %s, which was left by a thin pool that was half built", part.full_name)
            activation.remove(vg, part)
        case plan.ReserveUnwiped(bearer, listed):
            unwiped.reserve(node, group, bearer, listed)
        case plan.CreatePool(absent):
            sized_pools.create(group, vg, absent)
        case plan.BuildPool(name):
            pool_steps.carry_out(group, name, Step.MAKE)
        case plan.ActivatePool(pool):
            activation.activate(vg, pool)
        case plan.GrowPool(name, step):
            pool_steps.carry_out(group, name, step)
        case plan.RecordLegs(name, assignment):
            commands.retag_group(
                vg, volume_tags.sharing_tags(name, vg.tags), {volume_tags.sharing_tag(name, assignment)}
            )
        case _:
            assert_never(change)
