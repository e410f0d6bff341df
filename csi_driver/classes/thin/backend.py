"""Classes whose volumes lie in a thin pool."""

from collections.abc import Iterator

from csi_driver import config
from csi_driver.capacity import Figures, Run, layout_of
from csi_driver.capacity.budgets import Budget
from csi_driver.capacity.pool_plan import Site, metadata_copies
from csi_driver.capacity.thin import ThinPool, lendable_bytes, thin_figures
from csi_driver.classes.backend import Backend, ClassCapacity, Members
from csi_driver.classes.disks import disks_of, pool_shortfall
from csi_driver.classes.thin import own_pools, pool_sites
from csi_driver.config import LayoutSettings, StorageClass, Wipe
from csi_driver.engine import Context
from csi_driver.health import device_health
from csi_driver.health.conditions import Condition
from csi_driver.lvm import LogicalVolume, VolumeGroup
from csi_driver.metadata import Record
from csi_driver.node import Group, Inventory, Volume


class Thin(Backend):
    copies_feature = "thin-copies"
    needs_discards = True

    def extent_layout(self, settings: StorageClass) -> LayoutSettings:
        return _layout(settings).backing

    def pool_name(self, settings: StorageClass) -> str:
        return _layout(settings).pool

    def draws_on(self, vg: VolumeGroup, settings: StorageClass) -> set[str]:
        return {f"pool {self.pool_name(settings)}"}

    def capacity(
        self, inventory: Inventory, name: str, settings: StorageClass, members: Members
    ) -> ClassCapacity:
        thin = _layout(settings)
        vg = inventory.vg
        lv = vg.volumes.get(thin.pool)
        site = pool_sites.site_of(inventory, name, settings, members.budget)
        if lv is None or not lv.is_thin_pool:
            reason = f"group {vg.name} has no thin pool {thin.pool}{_why_absent(vg, settings, site)}"
            return ClassCapacity(Figures().blocked(reason))
        released = {volume.id for volume in members.released}
        temporary = (each.lv for each in inventory.temporary() if each.id not in released)
        pool = ThinPool(
            vg.extent_bytes,
            lv.size_bytes + members.unbuilt_bytes,
            (lv.data_percent or 0) * lv.size_bytes / (lv.size_bytes + members.unbuilt_bytes),
            lv.metadata_percent or 0,
            lv.zeroes_new_blocks,
            tuple(volume.size_bytes for volume in members.own),
            sum(volume.lv.size_bytes for volume in members.neighbours if volume.lv.pool == thin.pool),
            sum(other.size_bytes for other in inventory.foreign() if other.pool == thin.pool),
            members.headers,
            sum(each.size_bytes for each in temporary if each.pool == thin.pool),
        )
        figures = thin_figures(settings, thin, pool)
        if figures.obstacle is None and (lv.health or lv.data_percent is None):
            figures = figures.blocked(f"thin pool {thin.pool} is {lv.health or 'not active'}")
        if settings.share and members.budget and _is_over(vg, settings, members.budget, site):
            figures = figures.blocked(
                f"thin pool {thin.pool} holds more than the class's share of {settings.share}, and cannot "
                "shrink: raise the share, or add a disk"
            )
        unrecorded = site.sharing if site and site.layout.legs > 1 and site.sharing != site.recorded else None
        lendable = lendable_bytes(settings, thin, pool)
        return ClassCapacity(figures, unrecorded=unrecorded, basis=pool, lendable_bytes=lendable)

    def allocate(self, context: Context, capacity: ClassCapacity, record: Record, size: int) -> Volume:
        layout = layout_of(context.group.classes[record.class_name].layout)
        return context.writer.create_thin(context.vg, record, layout, size + record.header_bytes)

    def grow(self, context: Context, capacity: ClassCapacity, volume: Volume, size: int) -> Volume:
        context.writer.extend_thin(volume.lv, size + volume.record.header_bytes)
        return context.group.cache.reread(volume.id)

    def loan(self, capacity: ClassCapacity, source: Volume) -> list[Run] | None:
        """A thin snapshot cannot be held to a size. If its source is rewritten, it takes as much again."""
        return [] if source.lv.size_bytes <= capacity.lendable_bytes else None

    def describe_loan(self, source: Volume) -> str:
        size = source.lv.size_bytes
        return f"the temporary snapshot of a copy, which borrows the {size} bytes of its source from the pool"

    def needs_zeroing(self, group: Group, record: Record) -> bool:
        return False

    def copies_by_snapshot(self, source: Volume, group: Group, copy: Record) -> bool:
        """Only within one pool, which the layout names."""
        return source.vg.name == group.name and source.record.layout == copy.layout

    def reads_zeros_where_unwritten(self, volume: Volume) -> bool:
        return volume.vg.volumes[volume.lv.pool].zeroes_new_blocks

    def wipe_method(self, wanted: Wipe) -> Wipe:
        """A pool zeroes blocks as it hands them out. Zeroing a thin volume would only fill the pool."""
        return "none"

    def conditions(
        self, vg: VolumeGroup, lv: LogicalVolume, settings: StorageClass | None
    ) -> Iterator[Condition]:
        yield from device_health.of_disks(vg, lv)
        if (pool := vg.holder_of(lv)).is_thin_pool:
            layout = settings and settings.layout
            thin = layout if isinstance(layout, config.Thin) else config.Thin(pool.name)
            yield from device_health.of_pool(pool, thin.threshold, bool(settings and settings.share))
            yield from _of_backing(pool, thin)

    def mismatch(self, vg: VolumeGroup, lv: LogicalVolume, settings: StorageClass) -> str | None:
        return None if lv.pool == self.pool_name(settings) else f"it is in thin pool {lv.pool}"


def _why_absent(vg: VolumeGroup, settings: StorageClass, site: Site | None) -> str:
    thin = _layout(settings)
    if own_pools.loose_parts(vg, thin.pool):
        return ": it is half built"
    if lv := vg.volumes.get(thin.pool):
        return f": that is the name of a {lv.segment_type} volume"
    if site and (taken := own_pools.metadata_name(thin.pool)) in vg.volumes:
        return f": another volume has the name {taken}, which its metadata needs at first"
    if shortfall := site.obstacle if site else pool_shortfall(vg, settings):
        return f", nor room for one{f' of {thin.size} bytes' if thin.size else ''}: {shortfall}"
    return ""


def _is_over(vg: VolumeGroup, settings: StorageClass, budget: Budget, site: Site | None) -> bool:
    """On all its disks together, or on those of one leg. A repair may load one disk more than another."""
    disks = disks_of(vg, settings)
    held = sum(run.length for run in vg.volumes[_layout(settings).pool].inner_runs if run.disk in disks)
    return held > budget.extents.total() or bool(site and site.outgrows_a_leg)


def _of_backing(pool: LogicalVolume, thin: config.Thin) -> Iterator[Condition]:
    """`backing` does not convert a pool that exists."""
    wanted = layout_of(thin.backing)
    if wanted.metadata_extents and pool.name == thin.pool and (backing := own_pools.backing_of(pool)):
        actual = layout_of(backing)
        if metadata_copies(actual) < metadata_copies(wanted):
            message = f"degraded: thin pool {pool.name} is {actual.name}, and its backing is {wanted.name}"
            advice = f"Convert {pool.full_name}_tdata and _tmeta with `lvconvert`, or correct `backing`."
            yield Condition("warning", message, advice, "RedundancyReduced")


def _layout(settings: StorageClass) -> config.Thin:
    assert isinstance(settings.layout, config.Thin)
    return settings.layout
