"""What is due in a group. These functions are pure, and they are all of the recovery from a crash."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from csi_driver.capacity.extents import Run
from csi_driver.capacity.sharing import Sharing
from csi_driver.classes.backends import backend_of
from csi_driver.classes.capacity import capacity_of
from csi_driver.classes.disks import free_extents_of
from csi_driver.classes.thin import own_pools, pool_sites, sized_pools
from csi_driver.classes.thin.pool_sites import Step
from csi_driver.classes.thin.sized_pools import AbsentPool
from csi_driver.config import StorageClass
from csi_driver.disks.replace import move
from csi_driver.engine.step import Activity, JobKind, Task
from csi_driver.lvm.model import LogicalVolume, Pvmove, VolumeGroup
from csi_driver.metadata.states import State
from csi_driver.node.inventory import Inventory, Volume
from csi_driver.node.timetable import Attempt
from csi_driver.volumes.wipe import unwiped
from csi_driver.work.table import JOBS

# The longest. What keeps a pool inactive is often mended outside the group, where the plan cannot see it.
ACTIVATION_PAUSE_SECONDS = 10.0
UNDO_PAUSE_SECONDS = 30.0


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
class Retried:
    """Its failure holds up nothing else in the group. It is tried again after a pause."""

    attempt: Attempt = field(default=Attempt(""), kw_only=True, compare=False)


@dataclass(frozen=True)
class UndoPvmove(Retried):
    pvmove: Pvmove


@dataclass(frozen=True)
class RemoveRemnants(Retried):
    """Of a pvmove."""


@dataclass(frozen=True)
class FinishPiece(Retried):
    """Of a move."""


@dataclass(frozen=True)
class RemoveLoosePart(Retried):
    part: LogicalVolume


@dataclass(frozen=True)
class BuildPool(Retried):
    class_name: str


@dataclass(frozen=True)
class GrowPool(Retried):
    class_name: str
    step: Step


@dataclass(frozen=True)
class ActivatePool(Retried):
    """Only an active pool tells how full it is."""

    pool: LogicalVolume


@dataclass(frozen=True)
class RecordLegs:
    class_name: str
    assignment: Sharing


Change = (
    UndoPvmove
    | RemoveRemnants
    | FinishPiece
    | RemoveHalfBuilt
    | RemoveLoosePart
    | ReserveUnwiped
    | CreatePool
    | BuildPool
    | ActivatePool
    | GrowPool
    | RecordLegs
)
# Each kind can alter what is due of the later ones, so the group is read again between them. For example,
# a new pool is a foreign volume to the thick classes, and bears on their leg assignment.
ORDER = (
    UndoPvmove,
    RemoveRemnants,
    FinishPiece,
    RemoveHalfBuilt,
    RemoveLoosePart,
    ReserveUnwiped,
    CreatePool,
    BuildPool,
    RemoveLoosePart,  # Again, for a build that has just failed.
    ActivatePool,
    GrowPool,
    RecordLegs,
)


def attempt_at(change: Change) -> Attempt | None:
    return change.attempt if isinstance(change, Retried) else None


def changes(
    inventory: Inventory,
    classes: Mapping[str, StorageClass],
    building: Set[str],
    pool_failures: Mapping[str, int],
) -> Iterator[Change]:
    """The short changes that must be made before any figure is given, so that none moves for them later.
    `building` has the IDs that running calls are building."""
    vg = inventory.vg
    for pvmove in move.cut_off(vg) if vg.writable else ():
        attempt = Attempt(
            f"undo {vg.name}/{pvmove.name}", (pvmove, tuple(vg.missing_disks)), UNDO_PAUSE_SECONDS
        )
        yield UndoPvmove(pvmove, attempt=attempt)
    if vg.writable and move.has_remnants(vg):
        yield RemoveRemnants(attempt=Attempt(f"clear up after a pvmove in group {vg.name}", vg.sequence))
    if vg.writable and move.is_unfinished(vg):
        what = f"finish a move in group {vg.name}"
        yield FinishPiece(attempt=Attempt(what, tuple(vg.missing_disks), UNDO_PAUSE_SECONDS))
    for volume in inventory.where(State.BUILDING):
        if vg.writable and volume.id not in building:
            yield RemoveHalfBuilt(volume)
    for part in pool_sites.left_over(inventory) if vg.writable else ():
        yield RemoveLoosePart(part, attempt=Attempt(f"remove {part.full_name}", part.device_uuid))
    for bearer, listed in unwiped.due(inventory):
        yield ReserveUnwiped(bearer, listed)
    for absent in sized_pools.absent(vg, classes):
        free = sum(free_extents_of(vg, absent.settings).values())
        # LVM changes the group even in failing to make a pool, so it is not asked to in vain.
        if free * vg.extent_bytes > absent.size_bytes and free != pool_failures.get(absent.name):
            yield CreatePool(absent)
    pools = (backend_of(settings).pool_of(vg, settings) for settings in classes.values())
    for pool in {pool.name: pool for pool in pools if pool}.values():
        if pool.is_thin_pool and pool.active is False and pool.data_percent is None:
            what, state = f"activate thin pool {pool.full_name}", (vg.sequence, tuple(vg.missing_disks))
            yield ActivatePool(pool, attempt=Attempt(what, state, ACTIVATION_PAUSE_SECONDS))
    # Extents that are listed as unwiped are free in LVM until they have been reserved.
    for work in () if unwiped.due(inventory) else pool_sites.due(inventory, classes):
        # With no budget, the leg assignment changes with every volume that comes or goes.
        basis = work.site.sharing.basis if work.site.disks.budget else work.site.disks.disks
        attempt = Attempt(f"{work.step.value} thin pool {vg.name}/{work.pool}", basis)
        if work.step is Step.MAKE:
            yield BuildPool(work.class_name, attempt=attempt)
        else:
            yield GrowPool(work.class_name, work.step, attempt=attempt)
    for name in classes:
        if assignment := capacity_of(inventory, classes, name).unrecorded:
            yield RecordLegs(name, assignment)


def jobs(inventory: Inventory, activity: Activity) -> list[tuple[JobKind, Task]]:
    """The background work that the tags call for, and that is not running."""
    return [(kind, task) for kind in JOBS for task in kind.due(inventory, activity)]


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
