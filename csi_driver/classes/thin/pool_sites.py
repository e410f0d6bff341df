"""From a group's inventory to the site of a class's thin pool, and to the work that is due there. Pure."""

from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

from csi_driver.capacity.budgets import Budget
from csi_driver.capacity.extents import Pool, Run
from csi_driver.capacity.layouts import layout_of
from csi_driver.capacity.pool_plan import Site, metadata_copies
from csi_driver.classes import shares
from csi_driver.classes.disks import disks_of
from csi_driver.classes.thin import own_pools
from csi_driver.config import Linear, StorageClass, Thin
from csi_driver.disks.replace import projection
from csi_driver.lvm.model import LogicalVolume, VolumeGroup
from csi_driver.metadata import volume_tags
from csi_driver.node.inventory import Inventory

# Of the class's threshold. The metadata is grown well before it would stop creates.
_FILLING = 2 / 3


class Step(Enum):
    MAKE = "make"
    GROW_METADATA = "grow the metadata of"
    GROW_DATA = "grow"


class Work(NamedTuple):
    step: Step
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
    if not is_built_from_parts(settings):
        return None
    key = (Site, name, settings, budget and (*budget.extents.items(), *budget.left.items()))
    if key not in inventory.lasting_memo:
        inventory.lasting_memo[key] = _site(inventory.vg, name, settings, budget, ())
    site: Site | None = inventory.lasting_memo[key]
    return site


def _site(
    vg: VolumeGroup, name: str, settings: StorageClass, budget: Budget | None, spare: tuple[Run, ...]
) -> Site | None:
    thin = settings.layout
    assert isinstance(thin, Thin)
    disks = disks_of(vg, settings)
    free = tuple(run for disk in disks for run in vg.disks[disk].free)
    pool = Pool(vg.extent_bytes, disks, free, budget=budget if settings.share else None)
    recorded, lv = volume_tags.read_sharing(name, vg.tags), vg.volumes.get(thin.pool)
    if lv is None:
        return Site(thin.backing, pool, recorded, None, spare, thin.size)
    backing, built = own_pools.backing_of(lv), own_pools.built(vg, lv)
    return Site(backing, pool, recorded, built, spare) if settings.share and backing and built else None


def due(inventory: Inventory, classes: Mapping[str, StorageClass]) -> list[Work]:
    """In the order in which to do it. Each step changes what the next one should take."""
    key = (Work, tuple(classes.items()))
    if key not in inventory.memo and projection.has_leaving_disk(inventory):
        # A pool cannot shrink, so it takes no room before the order is past cancelling. But its metadata
        # must not fill meanwhile.
        blocked = inventory.vg.missing_disks or projection.obstacle(inventory, classes)
        then = [] if blocked else due(projection.projected(inventory, classes), classes)
        inventory.memo[key] = [work for work in then if work.step is Step.GROW_METADATA and work.filling]
    elif key not in inventory.memo:
        vg = inventory.vg
        # A pool that has a size is foreign, and so bears on the shares.
        names = sorted(classes, key=lambda name: bool(classes[name].share))
        changeable = vg.writable and not vg.missing_disks
        inventory.memo[key] = [w for name in names if changeable for w in _due(inventory, classes, name)]
    found: list[Work] = inventory.memo[key]
    return found


def _due(inventory: Inventory, classes: Mapping[str, StorageClass], name: str) -> list[Work]:
    vg, settings, thin = inventory.vg, classes[name], classes[name].layout
    if not isinstance(thin, Thin) or not is_built_from_parts(settings):
        return []
    if inventory.zeroes_for(f"{thin.pool}_tmeta"):
        return []
    key = (Work, name, tuple(classes.items()))
    if key not in inventory.lasting_memo:
        budget, spare = shares.budget_of(inventory, classes, name), own_pools.spare_held(vg, classes, name)
        inventory.lasting_memo[key] = _site(vg, name, settings, budget, spare)
    site: Site | None = inventory.lasting_memo[key]
    if site is None:
        return []
    if site.built is None:
        # A class whose layout or pool was changed by mistake must not lose its share to a second pool.
        changed = any(not volume.record.deleted for volume in inventory.of_class(name))
        in_the_way = changed or own_pools.metadata_name(thin.pool) in vg.volumes
        return [] if in_the_way or site.obstacle else [Work(Step.MAKE, name, thin.pool, site)]
    lv = vg.volumes[thin.pool]
    if lv.data_percent is None:
        return []
    filling = (lv.metadata_percent or 0) >= _FILLING * thin.threshold
    # A pool that has lost legs must not grow into the room that it needs to get them back.
    as_configured = site.layout.name == layout_of(thin.backing).name
    whole = as_configured and len(site.built.metadata.legs) >= metadata_copies(site.layout)
    more = {Step.GROW_METADATA: site.more_metadata(filling), Step.GROW_DATA: whole and site.more_data}
    if inventory.zeroes_for(thin.pool):  # That can take long, and the metadata must not fill meanwhile.
        more = {Step.GROW_METADATA: filling and more[Step.GROW_METADATA]}
    return [Work(step, name, thin.pool, site, filling) for step, extents in more.items() if extents]


def left_over(inventory: Inventory) -> list[LogicalVolume]:
    """The loose parts of any pool, configured or not. LVM would remove a snapshot of one along with it."""
    if "loose parts" not in inventory.memo:
        vg, foreign = inventory.vg, inventory.foreign()
        pools = sorted({pool for lv in foreign for pool in volume_tags.read_pools(lv.tags)})
        parts = (part for pool in pools for part in own_pools.loose_parts(vg, pool))
        inventory.memo["loose parts"] = [p for p in parts if all(lv.origin != p.name for lv in foreign)]
    found: list[LogicalVolume] = inventory.memo["loose parts"]
    return found
