"""What is due in a group. These functions are pure, and they are all of the recovery from a crash."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass

from csi_driver.capacity.extents import Run
from csi_driver.capacity.sharing import Sharing
from csi_driver.config import StorageClass
from csi_driver.lvm.model import LogicalVolume
from csi_driver.volumes.backends import thin_pools
from csi_driver.volumes.backends.choosing import backend_of
from csi_driver.volumes.backends.class_capacity import capacity_of
from csi_driver.volumes.backends.class_disks import free_extents_of
from csi_driver.volumes.backends.thin_pools import AbsentPool
from csi_driver.volumes.jobs import unwiped
from csi_driver.volumes.jobs.kinds import Activity, JobKind, Task
from csi_driver.volumes.jobs.table import JOBS
from csi_driver.volumes.state.inventory import Inventory, Volume
from csi_driver.volumes.state.states import State


@dataclass(frozen=True)
class RemoveHalfBuilt:
    volume: Volume


@dataclass(frozen=True)
class ReserveUnwiped:
    # The volume whose tags list the extents, or None for the group.
    bearer: LogicalVolume | None
    classes_by_run: dict[Run, str]


@dataclass(frozen=True)
class CreatePool:
    pool: AbsentPool


@dataclass(frozen=True)
class ActivatePool:
    """Only an active pool tells how full it is."""

    pool: LogicalVolume


@dataclass(frozen=True)
class RecordLegs:
    class_name: str
    assignment: Sharing


Change = RemoveHalfBuilt | ReserveUnwiped | CreatePool | ActivatePool | RecordLegs
# Each kind can alter what is due of the later ones, so the group is read again between them. For example,
# a new pool is a foreign volume to the thick classes, and bears on their leg assignment.
ORDER = (RemoveHalfBuilt, ReserveUnwiped, CreatePool, ActivatePool, RecordLegs)


def changes(
    inventory: Inventory,
    classes: Mapping[str, StorageClass],
    building: Set[str],
    pool_failures: Mapping[str, int],
) -> Iterator[Change]:
    """The short changes that must be made before any figure is given, so that none moves for them later.
    `building` has the IDs that running calls are building."""
    vg = inventory.vg
    for volume in inventory.where(State.BUILDING):
        if vg.writable and volume.id not in building:
            yield RemoveHalfBuilt(volume)
    for bearer, listed in unwiped.due(inventory):
        yield ReserveUnwiped(bearer, listed)
    for absent in thin_pools.absent(vg, classes):
        free = sum(free_extents_of(vg, absent.settings).values())
        # LVM changes the group even in failing to make a pool, so it is not asked to in vain.
        if free * vg.extent_bytes > absent.size_bytes and free != pool_failures.get(absent.name):
            yield CreatePool(absent)
    pools = (backend_of(settings).pool_of(vg, settings) for settings in classes.values())
    for pool in {pool.name: pool for pool in pools if pool}.values():
        if pool.is_thin_pool and pool.active is False and pool.data_percent is None:
            yield ActivatePool(pool)
    for name in classes:
        if assignment := capacity_of(inventory, classes, name).unrecorded:
            yield RecordLegs(name, assignment)


def jobs(inventory: Inventory, activity: Activity) -> list[tuple[JobKind, Task]]:
    """The background work that the tags call for, and that is not running."""
    return [(kind, task) for kind in JOBS for task in kind.due(inventory, activity)]


def to_resume(inventory: Inventory) -> list[Volume]:
    """At the start only. LVM suspends a volume while it grows or snapshots it, and if it died with the last
    driver, the volume's users still wait. Later, a suspended volume is an administrator's doing."""
    return [volume for volume in inventory.volumes.values() if volume.lv.is_suspended]
