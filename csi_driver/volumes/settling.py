"""What must be done to a group before any figure is given, so that no figure moves for it later."""

import logging
from collections.abc import Callable, Iterator
from functools import partial

from csi_driver.config import Thin
from csi_driver.errors import NoExtents, ProgramFailed, WrongState
from csi_driver.lvm import commands
from csi_driver.lvm.state import LogicalVolume, VolumeGroup
from csi_driver.volumes import records
from csi_driver.volumes.books import books_of, disks_of
from csi_driver.volumes.group import Group
from csi_driver.volumes.inventory import Inventory
from csi_driver.volumes.records import State
from csi_driver.volumes.store import Store

log = logging.getLogger(__name__)

Chores = Iterator[Callable[[], None]]


def read_settled(store: Store, group: Group) -> Inventory | None:
    """Like `settled`, but it takes the lock itself, and only if there is something to do."""
    inventory = group.read()
    if inventory and any(any(stage(store, group, inventory)) for stage in _STAGES):
        with group.locked():
            return settled(store, group)
    return inventory


def settled(store: Store, group: Group) -> Inventory | None:
    """With the group locked: do the chores, and return the group as it then is."""
    inventory = group.read()
    for stage in _STAGES:
        if inventory and (chores := list(stage(store, group, inventory))):
            for chore in chores:
                chore()
            inventory = group.read()
    return inventory


def _debris(store: Store, group: Group, inventory: Inventory) -> Chores:
    if inventory.vg.writable and not inventory.vg.missing_disks:
        for volume in inventory.where(State.BUILDING):
            if volume.id not in store.building:
                yield partial(_remove_debris, volume.lv)


def _remove_debris(lv: LogicalVolume) -> None:
    log.info("removing %s, which was left half built", lv.full_name)
    commands.remove(lv)


def _thin_pools(store: Store, group: Group, inventory: Inventory) -> Chores:
    vg = inventory.vg
    seen = set()
    for settings in group.classes.values():
        thin = settings.layout
        if not isinstance(thin, Thin) or thin.pool in seen:
            continue
        pool = vg.volumes.get(thin.pool)
        if pool is None and thin.size and vg.writable and not vg.missing_disks:
            seen.add(thin.pool)
            disks = disks_of(vg, settings)
            free = sum(run.length for disk in disks for run in vg.disks[disk].free)
            # LVM changes the group even in failing to make a pool, so it is not asked to in vain.
            if free * vg.extent_bytes > thin.size and free != group.pool_failures.get(thin.pool):
                yield partial(_create_pool, group, vg, thin.pool, thin.size, disks, free)
        elif pool and pool.is_thin_pool and pool.active is False and pool.data_percent is None:
            seen.add(thin.pool)
            yield partial(_activate_pool, pool)


def _create_pool(
    group: Group, vg: VolumeGroup, name: str, size_bytes: int, disks: tuple[str, ...], free_extents: int
) -> None:
    try:
        commands.create_thin_pool(vg, name, size_bytes, disks)
        log.info("created thin pool %s/%s", vg.name, name)
    except NoExtents as error:
        group.pool_failures[name] = free_extents
        log.warning("cannot create thin pool %s/%s: %s", vg.name, name, error)


def _activate_pool(pool: LogicalVolume) -> None:
    """Only an active pool tells how full it is."""
    try:
        commands.activate(pool)
    except (ProgramFailed, WrongState) as error:
        log.warning("cannot activate thin pool %s: %s", pool.full_name, error)


def _sharings(store: Store, group: Group, inventory: Inventory) -> Chores:
    for name, settings in group.classes.items():
        if sharing := books_of(inventory, name, settings).unrecorded:
            old = records.sharing_tags(name, inventory.vg.tags)
            yield partial(commands.retag_group, inventory.vg, old, {records.sharing_tag(name, sharing)})


# In this order: a new pool is a foreign volume to the thick classes, and so bears on their sharing-out.
_STAGES = (_debris, _thin_pools, _sharings)
