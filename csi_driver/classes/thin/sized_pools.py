"""The thin pools that have only a size, which LVM lays out: which are still to be made, and making one."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from csi_driver.capacity.new_pool import disk_choices
from csi_driver.classes.disks import free_extents_of, pool_extents, pool_shortfall
from csi_driver.classes.thin import pool_sites
from csi_driver.config import StorageClass, Thin
from csi_driver.errors import NoExtents
from csi_driver.lvm.changes import commands
from csi_driver.lvm.model import VolumeGroup
from csi_driver.metadata import orders
from csi_driver.node.group import Group
from csi_driver.node.inventory import Inventory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AbsentPool:
    name: str
    size_bytes: int
    # The first class that gives its size decides its disks.
    settings: StorageClass


def absent(vg: VolumeGroup, classes: Mapping[str, StorageClass]) -> list[AbsentPool]:
    """Empty while the group cannot be changed."""
    found: dict[str, AbsentPool] = {}
    for settings in (
        classes.values() if vg.writable and not (vg.missing_disks or orders.leaving(vg.tags)) else ()
    ):
        if isinstance(thin := settings.layout, Thin) and thin.size and thin.pool not in vg.volumes:
            found.setdefault(thin.pool, AbsentPool(thin.pool, thin.size, settings))
    return [pool for pool in found.values() if not pool_sites.is_built_from_parts(pool.settings)]


def to_come(vg: VolumeGroup, classes: Mapping[str, StorageClass]) -> list[str]:
    """The names of all pools that a driver would create, those that it builds from parts included."""
    names = {pool.name for pool in absent(vg, classes) if not pool_shortfall(vg, pool.settings)}
    if any(isinstance(it.layout, Thin) and it.layout.pool not in vg.volumes for it in classes.values()):
        due = pool_sites.due(Inventory(vg), classes)
        names |= {work.pool for work in due if work.step is pool_sites.Step.MAKE}
    return sorted(names)


def create(group: Group, vg: VolumeGroup, pool: AbsentPool) -> None:
    name, size_bytes, free = pool.name, pool.size_bytes, free_extents_of(vg, pool.settings)
    choices = disk_choices(free, pool_extents(vg, size_bytes))
    for disks in choices:
        try:
            commands.create_thin_pool(vg, name, size_bytes, disks)
        except NoExtents as error:
            if disks == choices[-1]:
                group.pool_failures[name] = sum(free.values())
                log.warning("cannot create thin pool %s/%s: %s", vg.name, name, error)
        else:
            log.info("created thin pool %s/%s", vg.name, name)
            return
