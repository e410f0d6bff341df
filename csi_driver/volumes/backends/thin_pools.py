"""Creating the thin pools that classes give a size for."""

import logging
from collections.abc import Callable, Iterator
from functools import partial

from csi_driver.capacity.new_pool import disk_choices
from csi_driver.config import Thin
from csi_driver.errors import NoExtents
from csi_driver.lvm import commands
from csi_driver.lvm.model import VolumeGroup
from csi_driver.volumes.backends.class_disks import free_extents_of, pool_extents
from csi_driver.volumes.state.group import Group

log = logging.getLogger(__name__)


def due(group: Group, vg: VolumeGroup) -> Iterator[Callable[[], None]]:
    """A step for each pool that is absent and may fit. The first class that gives its size decides."""
    if not vg.writable or vg.missing_disks:
        return
    seen = set(vg.volumes)
    for settings in group.classes.values():
        thin = settings.layout
        if isinstance(thin, Thin) and thin.size and thin.pool not in seen:
            seen.add(thin.pool)
            free = free_extents_of(vg, settings)
            total = sum(free.values())
            # LVM changes the group even in failing to make a pool, so it is not asked to in vain.
            if total * vg.extent_bytes > thin.size and total != group.pool_failures.get(thin.pool):
                yield partial(_create, group, vg, thin.pool, thin.size, free)


def _create(group: Group, vg: VolumeGroup, name: str, size_bytes: int, free: dict[str, int]) -> None:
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
