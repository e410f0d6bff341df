"""The thin pools that have only a size, which LVM lays out: which are still to be made, and making one."""

import logging
from dataclasses import dataclass

from csi_driver.capacity.new_pool import disk_choices
from csi_driver.classes.disks import free_extents_of, pool_extents, pool_shortfall
from csi_driver.classes.thin import pool_sites
from csi_driver.classes.thin.pool_sites import PoolChange
from csi_driver.config import StorageClass, Thin
from csi_driver.engine import Context, Situation, Step
from csi_driver.errors import NoExtents
from csi_driver.lvm import VolumeGroup
from csi_driver.metadata import group_tags
from csi_driver.node import Classes, Inventory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CreatePool(Step):
    name: str
    size_bytes: int
    # The first class that gives its size decides its disks.
    settings: StorageClass
    # How many extents were free when LVM last could not fit it.
    failed_with: int | None = None

    def ready(self, now: Situation) -> bool:
        """LVM changes the group even in failing to make a pool, so it is not asked to in vain."""
        free = sum(free_extents_of(now.inventory.vg, self.settings).values())
        return free * now.inventory.vg.extent_bytes > self.size_bytes and free != self.failed_with

    def describe(self, inventory: Inventory) -> str:
        return f"create thin pool {inventory.vg.name}/{self.name}"

    def run(self, context: Context) -> None:
        vg, free = context.vg, free_extents_of(context.vg, self.settings)
        choices = disk_choices(free, pool_extents(vg, self.size_bytes))
        for disks in choices:
            try:
                context.writer.create_pool(vg, self.name, self.size_bytes, disks)
            except NoExtents as error:
                if disks == choices[-1]:
                    context.group.pool_failures[self.name] = sum(free.values())
                    log.warning("cannot %s: %s", self.describe(context.inventory), error)
            else:
                log.info("created thin pool %s/%s", vg.name, self.name)
                return


def absent(vg: VolumeGroup, classes: Classes) -> list[CreatePool]:
    """Empty while the group cannot be changed."""
    found: dict[str, CreatePool] = {}
    can_change = vg.writable and not (vg.missing_disks or vg.shrunken_disks or group_tags.of(vg).leaving)
    for settings in classes.values() if can_change else ():
        if isinstance(thin := settings.layout, Thin) and thin.size and thin.pool not in vg.volumes:
            found.setdefault(thin.pool, CreatePool(thin.pool, thin.size, settings))
    return [pool for pool in found.values() if not pool_sites.is_built_from_parts(pool.settings)]


def to_come(vg: VolumeGroup, classes: Classes) -> list[str]:
    """The names of all pools that a driver would create, those that it builds from parts included."""
    names = {pool.name for pool in absent(vg, classes) if not pool_shortfall(vg, pool.settings)}
    if any(isinstance(it.layout, Thin) and it.layout.pool not in vg.volumes for it in classes.values()):
        due = pool_sites.due(Inventory(vg), classes)
        names |= {work.pool for work in due if work.change is PoolChange.MAKE}
    return sorted(names)
