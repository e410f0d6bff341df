"""Making and growing the thin pools that are built from parts. All of it runs with the group locked."""

import logging
from collections.abc import Iterable

from csi_driver.capacity.extents import Leg, Run, merged, per_disk
from csi_driver.classes import zeros
from csi_driver.classes.thin import own_pools, pool_sites
from csi_driver.classes.thin.pool_sites import Step, Work
from csi_driver.errors import WrongState
from csi_driver.host import targets
from csi_driver.lvm import redundancy
from csi_driver.lvm.changes import activation, commands
from csi_driver.lvm.model import LogicalVolume, VolumeGroup
from csi_driver.metadata import scrub_tags, volume_tags
from csi_driver.node.group import Group

log = logging.getLogger(__name__)


def carry_out(group: Group, class_name: str, step: Step) -> None:
    """The step is planned anew, since another pool may just have taken the extents."""
    inventory = group.cache.require()
    for work in pool_sites.due(inventory, group.classes):
        if (work.class_name, work.step) == (class_name, step):
            (_make if step is Step.MAKE else _grow)(group, inventory.vg, work)


def _make(group: Group, vg: VolumeGroup, work: Work) -> None:
    """Only the last command makes a pool. Until then the parts are loose, and a crash has them removed."""
    if unfinished := own_pools.unfinished_spares(vg):
        log.warning(
            "%s seems to be a spare that LVM did not finish; if so, remove it", unfinished[0].full_name
        )
    new = work.site.new_pool(with_spare=not vg.spare and not unfinished)
    _record(vg, work, new.spare)
    parts = {own_pools.metadata_name(work.pool): new.metadata, work.pool: new.data}
    for name, (layout, placement) in parts.items():
        rate = group.rate_limit.trickle * (name == work.pool)  # That of the metadata could never be raised.
        size = per_disk(placement.data[0]).total() * layout.data_legs * vg.extent_bytes
        tags = {volume_tags.pool_tag(work.pool), *[scrub_tags.agreed_tag(size)] * layout.has_parity}
        commands.create_thick(vg, name, tags, layout, placement, sync_rate=rate)
    vg = group.cache.require().vg
    made = {lv.name: lv for lv in own_pools.loose_parts(vg, work.pool)}
    for name, (_, placement) in parts.items():
        if name not in made or _sorted(made[name].legs) != _sorted(placement.legs):
            raise WrongState(f"LVM did not lay out {vg.name}/{name} as it was told")
    commands.join_thin_pool(vg, work.pool, own_pools.metadata_name(work.pool), new.chunk_bytes, new.spare)
    log.info("created thin pool %s/%s as %s", vg.name, work.pool, new.data.layout.name)


def _grow(group: Group, vg: VolumeGroup, work: Work) -> None:
    """Each command leaves a whole pool, so after a crash the rest is simply due again."""
    pool, of_data = vg.volumes[work.pool], work.step is Step.GROW_DATA
    part = f"{pool.name}_{'tdata' if of_data else 'tmeta'}"
    _refuse_unsound(vg, pool, part)
    layout, placement = work.site.grow_data() if of_data else work.site.grow_metadata(work.filling)
    _record(vg, work)
    # LVM suspends the pool just after the growth, and the kernel then skips the sync of the new part.
    if layout.metadata_extents and (unknown := zeros.not_zeros(group, vg, placement)):
        zeros.begin(group, vg, unknown, work.class_name, pool.name if of_data else part)
        return
    more = per_disk(placement.data[0]).total() * layout.data_legs * vg.extent_bytes
    with zeros.growth(pool, pool.size_bytes + more * of_data, onto_zeros=True):
        commands.extend_thick(vg, pool.name if of_data else part, layout, placement.steps())
        if of_data:
            activation.guard_raid10(pool)
    log.info(
        "grew the %s of thin pool %s by %d bytes", "data" if of_data else "metadata", pool.full_name, more
    )


def _refuse_unsound(vg: VolumeGroup, pool: LogicalVolume, part: str) -> None:
    """Growth reloads the pool, which would take dropped legs back unchecked, or commit to a dead device."""
    state, status = redundancy.examine(vg, pool), targets.thin_pool(pool.device_name)
    if status is None or status.needs_check or status.mode is targets.PoolMode.FAILED:
        raise WrongState("it is inactive, has failed, or needs a check")
    if state.needs_refresh:
        raise WrongState("one of its disks has dropped out")
    if any(each.rebuilding for each in state.parts if each.part.name == part):
        raise WrongState("a leg is being rebuilt")


def _record(vg: VolumeGroup, work: Work, spare: Iterable[Run] = ()) -> None:
    """Before any extent is taken: the leg assignment that the plan rests on, and whose the spare will be."""
    old: set[str] = set()
    new = {volume_tags.spare_tag(run, work.pool) for run in spare}
    if new:
        old |= {volume_tags.spare_tag(run, pool) for run, pool in volume_tags.read_spare(vg.tags).items()}
    if work.site.layout.legs > 1 and work.site.disks.budget:
        old |= volume_tags.sharing_tags(work.class_name, vg.tags)
        new.add(volume_tags.sharing_tag(work.class_name, work.site.sharing))
    if old != new:
        commands.retag_group(vg, old, new)


def _sorted(legs: Iterable[Leg]) -> list[Leg]:
    return sorted(map(merged, legs))
