"""The thin pools that the driver builds from parts: which volumes and extents are theirs."""

import re

from csi_driver import config
from csi_driver.capacity import layout_of
from csi_driver.capacity.extents import Held, Run, per_disk, without
from csi_driver.capacity.pool_plan import Built
from csi_driver.classes.disks import disks_of
from csi_driver.config import Thin
from csi_driver.lvm import LogicalVolume, Part, VolumeGroup
from csi_driver.metadata import group_tags, volume_tags
from csi_driver.node import Classes

# LVM makes its spare as a plain volume with such a name, and hides it in a later commit.
_UNFINISHED_SPARE = re.compile(r"lvol\d+")


def metadata_name(pool: str) -> str:
    """Until it is a part of the pool. The data has the pool's own name from the start."""
    return f"{pool}_newmeta"


def is_ours(pool: LogicalVolume) -> bool:
    return volume_tags.pool_tag(pool.name) in pool.tags


def loose_parts(vg: VolumeGroup, pool: str) -> list[LogicalVolume]:
    """The parts that were made for this pool and never joined, and so never held a volume. Both the name
    and the tag must say so: a repair brings metadata that was in use back with the tag, as POOL_meta0."""
    if (joined := vg.volumes.get(pool)) and joined.is_thin_pool:
        return []  # A swap by hand gives metadata that was in use any name, and it keeps the tag.
    named = (vg.volumes.get(name) for name in (pool, metadata_name(pool)))
    return [lv for lv in named if lv and volume_tags.pool_tag(pool) in lv.tags and lv.legs and not lv.origin]


def runs_held(vg: VolumeGroup, classes: Classes) -> dict[str, tuple[Run, ...]]:
    """By class, the extents that count against its share, and so are not foreign to its neighbours."""
    held = {}
    for name, pool in _shared(classes).items():
        runs = [run for part in loose_parts(vg, pool) for run in part.runs]
        if (lv := vg.volumes.get(pool)) and lv.is_thin_pool:
            runs += lv.inner_runs
        disks = disks_of(vg, classes[name])
        held[name] = (*(run for run in runs if run.disk in disks), *spare_held(vg, classes, name))
    return held


def _shared(classes: Classes) -> dict[str, str]:
    return {name: it.layout.pool for name, it in classes.items() if it.share and isinstance(it.layout, Thin)}


def spare_held(vg: VolumeGroup, classes: Classes, name: str) -> tuple[Run, ...]:
    """What counts against this class's share of the one spare that LVM keeps for all of a group's pools.

    That is what was set aside for it with the class's pool. If no pool is foreign, it is also whatever LVM
    has added since. No pool that the driver makes later changes whose it is."""
    shared, listed = _shared(classes), group_tags.of(vg).spare
    pools = sorted(lv.name for lv in vg.volumes.values() if lv.is_thin_pool)
    makers = [*sorted(set(listed.values())), *(pool for pool in pools if not is_ours(vg.volumes[pool]))]
    if name not in shared or makers[:1] != [shared[name]]:
        return ()
    runs = [*vg.spare, *(run for lv in unfinished_spares(vg) for run in lv.runs)]
    if not set(pools) <= set(shared.values()):
        runs = list(without(runs, without(runs, listed)))
    disks = disks_of(vg, classes[name])
    return tuple(run for run in runs if run.disk in disks)


def unfinished_spares(vg: VolumeGroup) -> list[LogicalVolume]:
    """What LVM left if it was cut off in making its spare. It has no tag, and so is never removed."""
    listed = group_tags.of(vg).spare
    return [
        lv
        for lv in (vg.volumes.values() if listed else ())
        if not lv.tags and _UNFINISHED_SPARE.fullmatch(lv.name) and lv.runs and not without(lv.runs, listed)
    ]


def backing_of(pool: LogicalVolume) -> config.ThickSettings | None:
    """The layout that its data has, but for the stripe size. None if no class could have that."""
    return _layout_of(_part(pool, "tdata"))


def built(vg: VolumeGroup, pool: LogicalVolume) -> Built | None:
    """None for a pool that the driver would not know how to grow, such as one with a cache."""
    held = []
    for part in (_part(pool, "tdata"), _part(pool, "tmeta")):
        if part is None or (settings := _layout_of(part)) is None:
            return None
        layout = layout_of(settings)
        extents = per_disk(part.legs[0]).total() - layout.metadata_extents
        held.append(Held(extents * layout.data_legs * vg.extent_bytes, part.legs))
    data, metadata = held
    if layout.data_legs > 1 or len(metadata.legs) > len(data.legs) or data.size_bytes != pool.size_bytes:
        return None
    return Built(pool.chunk_bytes, data, metadata)


def _part(pool: LogicalVolume, ending: str) -> Part | None:
    return next((part for part in pool.parts if part.name == f"{pool.name}_{ending}"), None)


def _layout_of(part: Part | None) -> config.ThickSettings | None:
    if part is None or len({per_disk(leg).total() for leg in part.legs}) != 1:
        return None
    legs = len(part.legs)
    match part.segment_type.partition("_")[0]:
        case "linear" if legs == 1:
            return config.Linear()
        case "striped":
            return config.Striped(legs)
        case "raid1":
            return config.Raid1(legs)
        case "raid10":
            return config.Raid10(legs // 2)
        case "raid5":
            return config.Raid5(legs - 1)
        case "raid6":
            return config.Raid6(legs - 2)
    return None
