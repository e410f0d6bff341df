"""What becomes of two groups when one is merged into the other. These functions are pure.

A class has one thin pool. If both groups have it, the volumes of the incoming pool are copied into ours under
names that make them foreign. The commit that merges the groups gives them their own names, and drops that
pool.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from csi_driver.classes.thin import own_pools
from csi_driver.lvm import LogicalVolume, VolumeGroup
from csi_driver.lvm.group_text import GroupText
from csi_driver.metadata import Kind, group_tags, ids, volume_tags
from csi_driver.node import Inventory

# These speak of one group's disks as a whole, or of its one spare.
_NOT_CARRIED = tuple(volume_tags.PREFIX + each for each in ("sharing=", "owner=", "stuck=", "spare:"))


def _digest(words: str) -> str:
    return hashlib.sha256(f"import/{words}".encode()).hexdigest()[:12]


def staged_in(vg: VolumeGroup) -> list[LogicalVolume]:
    """The copies that any import has made, whole or not. Each has the tags of its original."""
    start = f"{volume_tags.PREFIX}id="
    return [
        lv
        for lv in vg.volumes.values()
        if lv.is_thin and lv.name.startswith(Kind.TEMPORARY)
        for id_ in (tag.removeprefix(start) for tag in lv.tags if tag.startswith(start))
        if lv.name.startswith(f"{Kind.TEMPORARY}_{_digest(ids.lv_name_of(id_))}")
    ]


def volumes_in(vg: VolumeGroup, pool: str) -> list[LogicalVolume]:
    return [lv for lv in vg.volumes.values() if lv.pool == pool]


@dataclass(frozen=True)
class Merge:
    ours: VolumeGroup
    theirs: VolumeGroup
    # The UUID that this import has given their group.
    uuid: str

    def staged_name(self, lv: LogicalVolume, is_whole: bool) -> str:
        """The udev rule knows a temporary volume by its name. An earlier import's copy may be out of date."""
        return f"{Kind.TEMPORARY}_{_digest(lv.name)}{_digest(f'{self.uuid}/{is_whole}')}"

    @cached_property
    def _common_pools(self) -> list[str]:
        both = self.ours.volumes.keys() & self.theirs.volumes.keys()
        return sorted(
            n for n in both if self.ours.volumes[n].is_thin_pool and self.theirs.volumes[n].is_thin_pool
        )

    @cached_property
    def pools_to_remove(self) -> list[LogicalVolume]:
        """Empty ones that the driver has made, whose place the incoming pools take."""
        pools = (self.ours.volumes[name] for name in self._common_pools)
        return [lv for lv in pools if own_pools.is_ours(lv) and not volumes_in(self.ours, lv.name)]

    @cached_property
    def pools_to_drop(self) -> list[LogicalVolume]:
        """The other incoming pools."""
        removed = {lv.name for lv in self.pools_to_remove}
        return [self.theirs.volumes[name] for name in self._common_pools if name not in removed]

    @cached_property
    def _in_dropped_pools(self) -> list[LogicalVolume]:
        return [lv for pool in self.pools_to_drop for lv in volumes_in(self.theirs, pool.name)]

    @cached_property
    def to_copy(self) -> list[LogicalVolume]:
        """Nobody was given the ID of a half-built volume, and its pool may never have made it."""
        half_built = {ids.lv_name_of(id_) for id_ in Inventory(self.theirs).half_built}
        return [lv for lv in self._in_dropped_pools if lv.name not in half_built]

    @property
    def uncopied(self) -> list[LogicalVolume]:
        return [lv for lv in self.to_copy if self.staged_name(lv, True) not in self.ours.volumes]

    def obstacles(self) -> Iterator[str]:
        ours, theirs = self.ours, self.theirs
        if ours.missing_disks or not ours.writable or group_tags.of(ours).orders:
            yield f"group {ours.name} lacks a disk, is read-only, or has work on its disks under way"
        if theirs.extent_bytes != ours.extent_bytes:
            yield f"its extents have {theirs.extent_bytes} bytes, and this node's have {ours.extent_bytes}"
        sectors = [sorted({disk.sector_bytes for disk in vg.disks.values()}) for vg in (theirs, ours)]
        if sectors[0] != sectors[1]:
            yield f"its sectors have {sectors[0][0]} bytes, and this node's have {sectors[1][0]}"
        for name in sorted((ours.volumes.keys() & theirs.volumes.keys()) - set(self._common_pools)):
            yield f"both groups have a logical volume named {name}"
        known = {volume.lv.name for volume in Inventory(theirs).volumes.values()}
        for lv in (each for each in self.to_copy if each.name not in known):
            yield f"both groups have the thin pool {lv.pool}, and {lv.name} there is not Headroom's"

    @cached_property
    def tags(self) -> frozenset[str]:
        """What the dropped pools held is wiped. The legs of each class are assigned anew."""
        parts = {part.name for pool in self.pools_to_drop for part in pool.parts}
        kept = (tag for tag in self.theirs.tags if tag.partition("=")[2].partition("/")[0] not in parts)
        carried = (tag for tag in kept if not tag.startswith(_NOT_CARRIED))
        tags = group_tags.parse(self.ours.tags.union(carried))
        tags = replace(tags, spare=tags.spare if self._keeps_its_spare else group_tags.of(self.theirs).spare)
        return tags.with_unwiped(run for pool in self.pools_to_drop for run in pool.inner_runs).to_store()

    @property
    def _keeps_its_spare(self) -> bool:
        """LVM removes its spare with the last pool."""
        pools = (lv for lv in self.ours.volumes.values() if lv.is_thin_pool)
        return bool(self.ours.spare) and any(lv not in self.pools_to_remove for lv in pools)

    def text(self, ours: GroupText, theirs: GroupText) -> GroupText:
        """Once the empty pools are removed, and the copies are whole."""
        dropped = {lv.name for lv in (*self.pools_to_drop, *self._in_dropped_pools)}
        names = {self.staged_name(lv, True): lv.name for lv in self.to_copy}
        return ours.with_volumes_renamed(names).plus(theirs.without(dropped)).with_tags(self.tags)

    def outcome(self) -> VolumeGroup:
        """The group as it will be, before any pool has grown."""
        ours = self.ours.without(
            [*self.pools_to_remove, *staged_in(self.ours)], spare=not self._keeps_its_spare
        )
        theirs = self.theirs.without(self.pools_to_drop, spare=self._keeps_its_spare)
        return replace(
            ours,
            tags=self.tags,
            disks=ours.disks | theirs.disks,
            volumes=ours.volumes | theirs.volumes,
            spare=ours.spare or theirs.spare,
        )
