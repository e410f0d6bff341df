"""The steps that make, activate and grow thin pools."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

from csi_driver.capacity import Leg, merged
from csi_driver.classes import zeros
from csi_driver.classes.backends import backend_of
from csi_driver.classes.thin import own_pools, pool_sites
from csi_driver.classes.thin.pool_sites import PoolChange, Work, urgent
from csi_driver.engine import Context, Situation, Step
from csi_driver.errors import WrongState
from csi_driver.host import targets
from csi_driver.lvm import LogicalVolume, VolumeGroup, redundancy
from csi_driver.node import Attempt, Classes, Inventory, Projection

log = logging.getLogger(__name__)

# The longest. What keeps a pool inactive is often mended outside the group, where the plan cannot see it.
ACTIVATION_PAUSE_SECONDS = 10.0


@dataclass(frozen=True)
class RemoveLoosePart(Step):
    part: LogicalVolume

    repeats = True  # A build that fails leaves another of the same name.

    def describe(self, inventory: Inventory) -> str:
        return f"remove {self.part.full_name}"

    def attempt(self, inventory: Inventory) -> Attempt:
        return Attempt(self.describe(inventory), self.part.device_uuid)

    def run(self, context: Context) -> None:
        log.info("removing %s, which was left by a thin pool that was half built", self.part.full_name)
        context.writer.remove_loose_part(context.vg, self.part)


@dataclass(frozen=True)
class ActivatePool(Step):
    """Only an active pool tells how full it is."""

    pool: LogicalVolume

    def describe(self, inventory: Inventory) -> str:
        return f"activate thin pool {self.pool.full_name}"

    def attempt(self, inventory: Inventory) -> Attempt:
        basis = inventory.vg.sequence, inventory.vg.missing_disks
        return Attempt(self.describe(inventory), basis, ACTIVATION_PAUSE_SECONDS)

    def run(self, context: Context) -> None:
        context.writer.activate(context.vg, self.pool)


@dataclass(frozen=True)
class _TakesExtents(Step):
    work: Work

    def ready(self, now: Situation) -> bool:
        return not now.inventory.unreserved

    def describe(self, inventory: Inventory) -> str:
        return f"{self.work.change.value} thin pool {inventory.vg.name}/{self.work.pool}"

    def attempt(self, inventory: Inventory) -> Attempt:
        # With no budget, the leg assignment changes with every volume that comes or goes.
        site, pool = self.work.site, self.work.site.disks
        return Attempt(self.describe(inventory), site.sharing.basis if pool.budget else pool.disks)

    def _record(self, context: Context, spare: Leg = ()) -> None:
        """Before any extent is taken: the leg assignment that the plan rests on, and whose the spare is."""
        tags, work = context.inventory.tags, self.work
        if spare:
            tags = replace(tags, spare=dict.fromkeys(spare, work.pool))
        if work.site.layout.legs > 1 and work.site.disks.budget:
            tags = replace(tags, sharing={**tags.sharing, work.class_name: work.site.sharing})
        context.writer.update_group(context.vg, tags)


class BuildPool(_TakesExtents):
    """Only the last command makes a pool. Until then the parts are loose, and a crash has them removed."""

    def run(self, context: Context) -> None:
        vg, pool, metadata = context.vg, self.work.pool, own_pools.metadata_name(self.work.pool)
        if unfinished := own_pools.unfinished_spares(vg):
            name = unfinished[0].full_name
            log.warning("%s seems to be a spare that LVM did not finish; if so, remove it", name)
        new = self.work.site.new_pool(with_spare=not vg.spare and not unfinished)
        self._record(context, new.spare)
        parts = {metadata: new.metadata, pool: new.data}
        for name, (layout, placement) in parts.items():
            unknown = zeros.not_zeros(context, placement, reads=zeros.can_skip_sync(layout))
            # No scrub mends a pool's metadata.
            site = zeros.site_of(context, layout, placement, unknown, may_guess=name == pool)
            context.writer.create_part(vg, pool, name, site)
        vg = context.group.cache.require().vg
        made = {lv.name: lv for lv in own_pools.loose_parts(vg, pool)}
        for name, (_, placement) in parts.items():
            planned = sorted(map(merged, placement.legs))
            if name not in made or sorted(map(merged, made[name].legs)) != planned:
                raise WrongState(f"LVM did not lay out {vg.name}/{name} as it was told")
        context.writer.join_pool(vg, pool, metadata, new.chunk_bytes, new.spare)
        log.info("created thin pool %s/%s as %s", vg.name, pool, new.data.layout.name)


class GrowPool(_TakesExtents):
    """Each command leaves a whole pool, so after a crash the rest is simply due again."""

    announces = True

    def run(self, context: Context) -> None:
        vg, work = context.vg, self.work
        pool, of_data = vg.volumes[work.pool], work.change is PoolChange.GROW_DATA
        part = f"{pool.name}_{'tdata' if of_data else 'tmeta'}"
        _refuse_unsound(vg, pool, part)
        layout, placement = work.site.grow_data() if of_data else work.site.grow_metadata(work.filling)
        self._record(context)
        growing = pool.name if of_data else part
        # LVM suspends the pool just after the growth, and the kernel then skips the sync of the new part.
        if layout.metadata_extents and (unknown := zeros.not_zeros(context, placement)):
            zeros.begin(context.writer, vg, unknown, work.class_name, growing)
            return
        context.writer.extend(vg, pool, growing, layout, placement, zeros=True)
        if of_data:
            context.group.pools_to_spread.discard(work.class_name)
        more = placement.leg_extents * layout.data_legs * vg.extent_bytes
        what = "data" if of_data else "metadata"
        log.info("grew the %s of thin pool %s by %d bytes", what, pool.full_name, more)


def due(
    inventory: Inventory, classes: Classes, projection: Projection | None, to_spread: frozenset[str]
) -> Iterator[Step]:
    work = (
        urgent(inventory, classes, projection)
        if projection
        else pool_sites.due(inventory, classes, to_spread)
    )
    yield from (BuildPool(each) for each in work if each.change is PoolChange.MAKE)
    pools = (backend_of(settings).pool_of(inventory.vg, settings) for settings in classes.values())
    for pool in {pool.name: pool for pool in pools if pool}.values():
        if pool.is_thin_pool and pool.active is False and pool.data_percent is None:
            yield ActivatePool(pool)
    yield from (GrowPool(each) for each in work if each.change is not PoolChange.MAKE)


def _refuse_unsound(vg: VolumeGroup, pool: LogicalVolume, part: str) -> None:
    """Growth reloads the pool, which would take dropped legs back unchecked, or commit to a dead device."""
    state, status = redundancy.examine(vg, pool), targets.thin_pool(pool.device_name)
    if status is None or status.needs_check or status.mode is targets.PoolMode.FAILED:
        raise WrongState("it is inactive, has failed, or needs a check")
    if state.needs_refresh:
        raise WrongState("one of its disks has dropped out")
    if any(each.rebuilding for each in state.parts if each.part.name == part):
        raise WrongState("a leg is being rebuilt")
