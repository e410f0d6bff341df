"""What a group's tags call for. These functions are pure, and they are all of the recovery from a crash."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from typing import NamedTuple

from csi_driver.classes.capacity import RecordLegs, capacity_of
from csi_driver.classes.thin import own_pools, pool_sites, pool_steps, sized_pools
from csi_driver.classes.thin.pool_steps import RemoveLoosePart
from csi_driver.disks import autoactivation
from csi_driver.disks.replace import planner, recovery, replace_job
from csi_driver.engine import Activity, Job, Step, ready_among
from csi_driver.lvm import LogicalVolume, VolumeGroup
from csi_driver.node import Classes, Inventory
from csi_driver.volumes.building import RemoveHalfBuilt
from csi_driver.volumes.copy import copy_job
from csi_driver.volumes.wipe import unwiped, wipe_job


def changes(
    inventory: Inventory,
    classes: Classes,
    building: Set[str],
    pool_failures: Mapping[str, int],
    to_spread: frozenset[str] = frozenset(),
) -> Iterator[Step]:
    """The short steps that are ready and must be taken before any figure is given, so that none moves for
    them later. Each can alter what is due of the later ones: a new pool bears on the thick classes' legs.
    `building` has the IDs that running calls are building, and `to_spread` the classes whose pools they need
    larger."""
    vg, leaving = inventory.vg, inventory.tags.leaving
    if vg.writable:
        if leaving or vg.pvmoves or vg.placeholder:
            yield from recovery.due(vg)
        yield from (
            RemoveHalfBuilt(inventory.volumes[id_]) for id_ in sorted(inventory.half_built - building)
        )
        yield from map(RemoveLoosePart, pool_sites.left_over(inventory))
        yield from unwiped.due(inventory)
    absent = (replace(it, failed_with=pool_failures.get(it.name)) for it in sized_pools.absent(vg, classes))
    yield from ready_among(absent, inventory)
    projection = planner.project(inventory, classes) if leaving else None
    yield from ready_among(pool_steps.due(inventory, classes, projection, to_spread), inventory)
    for name in classes:
        if assignment := capacity_of(inventory, classes, name, projection=projection).unrecorded:
            yield RecordLegs(name, assignment)


def jobs(inventory: Inventory, activity: Activity) -> list[Job]:
    """Those that are not running, whether or not they are ready."""
    due = (
        *copy_job.due(inventory),
        *wipe_job.due(inventory, activity),
        *replace_job.due(inventory),
        *autoactivation.due(inventory),
    )
    return [job for job in due if job.key not in activity.running]


class Suspended(NamedTuple):
    # A volume's ID, or a pool's name.
    id: str
    lv: LogicalVolume
    vg: VolumeGroup


def to_resume(inventory: Inventory) -> list[Suspended]:
    """At the start only. LVM suspends a volume or a pool while it grows or snapshots it, and if it died with
    the last driver, the users still wait. Later, a suspended volume is an administrator's doing."""
    used = {volume.lv.pool for volume in inventory.volumes.values()}
    pools = (
        lv for lv in inventory.foreign() if lv.is_thin_pool and (lv.name in used or own_pools.is_ours(lv))
    )
    ours = {lv.full_name: lv for lv in pools} | {id_: volume.lv for id_, volume in inventory.volumes.items()}
    return [Suspended(id_, lv, inventory.vg) for id_, lv in ours.items() if lv.is_suspended]
