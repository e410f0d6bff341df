"""What must be done to a group before any figure is given, so that no figure moves for it later."""

import logging
from collections.abc import Callable, Iterator
from functools import partial

from csi_driver.config import Thin
from csi_driver.errors import ProgramFailed, WrongState
from csi_driver.lvm import activation, commands
from csi_driver.lvm.model import LogicalVolume, VolumeGroup
from csi_driver.volumes.backends import thin_pools
from csi_driver.volumes.state import records
from csi_driver.volumes.jobs import unwiped
from csi_driver.volumes.backends.class_capacity import capacity_of
from csi_driver.volumes.state.group import Group
from csi_driver.volumes.state.inventory import Inventory
from csi_driver.volumes.state.records import State
from csi_driver.volumes.state.store import Store

log = logging.getLogger(__name__)

Chores = Iterator[Callable[[], None]]


def read_settled(store: Store, group: Group) -> Inventory | None:
    """Like `settled`, but it takes the lock itself, and only if there is something to do."""
    inventory = group.cache.read()
    if inventory and any(any(stage(store, group, inventory)) for stage in _STAGES):
        with group.lock.held():
            return settled(store, group)
    return inventory


def settled(store: Store, group: Group) -> Inventory | None:
    """With the group locked: do the chores, and return the group as it then is."""
    inventory = group.cache.read()
    for stage in _STAGES:
        if inventory and (chores := list(stage(store, group, inventory))):
            for chore in chores:
                chore()
            inventory = group.cache.read()
    return inventory


def _debris(store: Store, group: Group, inventory: Inventory) -> Chores:
    if inventory.vg.writable:
        for volume in inventory.where(State.BUILDING):
            if volume.id not in store.operations.building:
                yield partial(_remove_debris, volume.lv)


def _remove_debris(lv: LogicalVolume) -> None:
    log.info("removing %s, which was left half built", lv.full_name)
    commands.remove(lv)


def _unwiped_extents(store: Store, group: Group, inventory: Inventory) -> Chores:
    for bearer, listed in unwiped.due(inventory):
        yield partial(unwiped.reserve, store, group, bearer, listed)


def _new_pools(store: Store, group: Group, inventory: Inventory) -> Chores:
    return thin_pools.due(group, inventory.vg)


def _inactive_pools(store: Store, group: Group, inventory: Inventory) -> Chores:
    layouts = (settings.layout for settings in group.classes.values())
    for name in dict.fromkeys(layout.pool for layout in layouts if isinstance(layout, Thin)):
        pool = inventory.vg.volumes.get(name)
        if pool and pool.is_thin_pool and pool.active is False and pool.data_percent is None:
            yield partial(_activate_pool, inventory.vg, pool)


def _activate_pool(vg: VolumeGroup, pool: LogicalVolume) -> None:
    """Only an active pool tells how full it is."""
    try:
        activation.activate(vg, pool)
    except (ProgramFailed, WrongState) as error:
        log.warning("cannot activate thin pool %s: %s", pool.full_name, error)


def _sharings(store: Store, group: Group, inventory: Inventory) -> Chores:
    for name, settings in group.classes.items():
        if sharing := capacity_of(inventory, name, settings).unrecorded:
            old = records.sharing_tags(name, inventory.vg.tags)
            yield partial(commands.retag_group, inventory.vg, old, {records.sharing_tag(name, sharing)})


# In this order: a new pool is a foreign volume to the thick classes, and so bears on their sharing-out.
_STAGES = (_debris, _unwiped_extents, _new_pools, _inactive_pools, _sharings)
