"""From a group's inventory to the site of a class's thin pool, and to the work that is due there. Pure."""

from enum import Enum
from typing import NamedTuple

from csi_driver.capacity import layout_of
from csi_driver.capacity.budgets import Budget
from csi_driver.capacity.extents import Pool, Run
from csi_driver.capacity.pool_plan import Site, metadata_copies
from csi_driver.classes import shares
from csi_driver.classes.disks import disks_of
from csi_driver.classes.thin import own_pools
from csi_driver.config import Linear, StorageClass, Thin
from csi_driver.lvm import LogicalVolume
from csi_driver.metadata import volume_tags
from csi_driver.node import Classes, Inventory, Projection, derived, lasting

# Of the class's threshold. The metadata is grown well before it would stop creates.
_FILLING = 2 / 3
# A pool spreads to new disks at its threshold. If it is overprovisioned, it does so by this at the latest.
_SPREADS_AT_PERCENT = 80


class PoolChange(Enum):
    MAKE = "make"
    GROW_METADATA = "grow the metadata of"
    GROW_DATA = "grow"


class Work(NamedTuple):
    change: PoolChange
    class_name: str
    pool: str
    site: Site
    # Whether the metadata is so full that it should be doubled.
    filling: bool = False


def is_built_from_parts(settings: StorageClass) -> bool:
    """A pool that has only a size is left to one command of LVM's."""
    thin = settings.layout
    return isinstance(thin, Thin) and bool(settings.share or (thin.size and thin.backing != Linear()))


def site_of(inventory: Inventory, name: str, settings: StorageClass, budget: Budget | None) -> Site | None:
    """For the class's figures, on which the spare has no bearing. None if the driver neither makes its pool
    from parts, nor grows it."""
    return _site(inventory, name, settings, budget, ()) if is_built_from_parts(settings) else None


@lasting
def _site(
    inventory: Inventory, name: str, settings: StorageClass, budget: Budget | None, spare: tuple[Run, ...]
) -> Site | None:
    vg, thin = inventory.vg, settings.layout
    assert isinstance(thin, Thin)
    disks = disks_of(vg, settings)
    free = tuple(run for disk in disks for run in vg.disks[disk].free)
    pool = Pool(vg.extent_bytes, disks, free, budget=budget if settings.share else None)
    recorded, lv = inventory.tags.sharing.get(name), vg.volumes.get(thin.pool)
    if lv is None:
        return Site(thin.backing, pool, recorded, None, spare, thin.size)
    backing, built = own_pools.backing_of(lv), own_pools.built(vg, lv)
    return Site(backing, pool, recorded, built, spare) if settings.share and backing and built else None


def due(inventory: Inventory, classes: Classes, to_spread: frozenset[str] = frozenset()) -> list[Work]:
    """In the order in which to do it. Each step changes what the next one should take. A pool cannot shrink,
    so it takes no room while a disk is leaving, as that order may be cancelled. Nor does it spread to new
    disks, which may be meant to replace the old ones, until it is nearly full or its class is `to_spread`."""
    return _all_due(inventory, classes, to_spread)


@derived
def _all_due(inventory: Inventory, classes: Classes, to_spread: frozenset[str]) -> list[Work]:
    vg = inventory.vg
    if not vg.writable or vg.missing_disks or vg.shrunken_disks or inventory.tags.leaving:
        return []
    # A pool that has a size is foreign, and so bears on the shares.
    names = sorted(classes, key=lambda name: bool(classes[name].share))
    return [work for name in names for work in _due(inventory, classes, name, name in to_spread)]


def urgent(inventory: Inventory, classes: Classes, projection: Projection) -> list[Work]:
    """What cannot wait until a disk has left: a pool's metadata must not fill meanwhile."""
    then = [] if inventory.vg.missing_disks or projection.obstacle else due(projection.inventory, classes)
    return [work for work in then if work.change is PoolChange.GROW_METADATA and work.filling]


@lasting
def _site_with_spare(inventory: Inventory, classes: Classes, name: str) -> Site | None:
    spare = own_pools.spare_held(inventory.vg, classes, name)
    return _site(inventory, name, classes[name], shares.budget_of(inventory, classes, name), spare)


def _due(inventory: Inventory, classes: Classes, name: str, is_needed: bool) -> list[Work]:
    vg, settings, thin = inventory.vg, classes[name], classes[name].layout
    if not isinstance(thin, Thin) or not is_built_from_parts(settings):
        return []
    if inventory.zeroes_for(f"{thin.pool}_tmeta") or not (site := _site_with_spare(inventory, classes, name)):
        return []
    if site.built is None:
        # A class whose layout or pool was changed by mistake must not lose its share to a second pool.
        changed = any(not volume.record.deleted for volume in inventory.of_class(name))
        in_the_way = changed or own_pools.metadata_name(thin.pool) in vg.volumes
        return [] if in_the_way or site.obstacle else [Work(PoolChange.MAKE, name, thin.pool, site)]
    lv = vg.volumes[thin.pool]
    if lv.data_percent is None:
        return []
    filling = (lv.metadata_percent or 0) >= _FILLING * thin.threshold
    whole = _is_whole(site, thin)
    spreads_at = min(thin.threshold, _SPREADS_AT_PERCENT if thin.overprovision > 1 else 100)
    waits = whole and site.spreads and not is_needed and lv.data_percent < spreads_at
    more = {
        PoolChange.GROW_METADATA: site.more_metadata(filling),
        PoolChange.GROW_DATA: whole and site.more_data,
    }
    if waits or inventory.zeroes_for(thin.pool):  # That can take long, and the metadata must not fill.
        more = {PoolChange.GROW_METADATA: filling and more[PoolChange.GROW_METADATA]}
    return [Work(change, name, thin.pool, site, filling) for change, extents in more.items() if extents]


def _is_whole(site: Site, thin: Thin) -> bool:
    """A pool that has lost legs must not grow into the room that it needs to get them back."""
    as_configured = site.layout.name == layout_of(thin.backing).name
    return as_configured and bool(
        site.built and len(site.built.metadata.legs) >= metadata_copies(site.layout)
    )


@lasting
def unbuilt_bytes(inventory: Inventory, classes: Classes, name: str) -> int:
    """What the class's pool will take of new disks once it is needed. The figures count that already."""
    thin = classes[name].layout
    if not isinstance(thin, Thin) or not classes[name].share:
        return 0
    parts = (thin.pool, f"{thin.pool}_tmeta")
    zeroing = [each.lv for each in inventory.temporary() if each.record.zeroes_for in parts]
    site = _site_with_spare(Inventory(inventory.vg.without(zeroing)) if zeroing else inventory, classes, name)
    return site.more_data * site.step if site and _is_whole(site, thin) and site.spreads else 0


@derived
def left_over(inventory: Inventory) -> list[LogicalVolume]:
    """The loose parts of any pool, configured or not. LVM would remove a snapshot of one along with it."""
    foreign = inventory.foreign()
    pools = sorted({pool for lv in foreign for pool in volume_tags.read_pools(lv.tags)})
    parts = (part for pool in pools for part in own_pools.loose_parts(inventory.vg, pool))
    return [part for part in parts if all(lv.origin != part.name for lv in foreign)]
