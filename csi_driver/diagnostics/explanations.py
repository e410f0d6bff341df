"""Why a class has the figures that it has, and what they would be with more disks."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec

from csi_driver.capacity import Run, per_disk
from csi_driver.capacity.account import Account, Part, thick_account, thin_account
from csi_driver.capacity.budgets import Budget
from csi_driver.capacity.sharing import leg_sizes, usable_extents
from csi_driver.capacity.thick import ThickLedger
from csi_driver.capacity.thin import ThinPool
from csi_driver.classes import backend_of, capacity_in, rivals_of
from csi_driver.classes.disks import closed_disks, extra_partitions
from csi_driver.classes.shares import division_of
from csi_driver.config import Percent, StorageClass, Thin
from csi_driver.diagnostics.overview import Row, class_row
from csi_driver.errors import InvalidRequest
from csi_driver.health import pool_advice
from csi_driver.health.pool_advice import PoolPart
from csi_driver.lvm import Disk, VolumeGroup
from csi_driver.node import Group, Inventory

# What pvcreate keeps of a disk by default.
LABEL_BYTES = 1 << 20


class DiskUse(Row):
    """The parts add up to the size. `ours` has the class's volumes with their copies and metadata."""

    path: str
    size: int
    labels: int
    foreign: int
    # What the class's share leaves to others. For a class with none, what the shares take.
    outside: int
    shared: int
    ours: int
    free: int
    stranded: int


class Leg(Row):
    # What it offers with no volume of ours on it. The smallest sets the total.
    size: int
    disks: list[DiskUse]


class Portion(Row):
    """What one share comes to, on all of its disks together."""

    # The class that has it. For what the shares leave, the classes with none.
    classes: list[str]
    # None for what the shares leave.
    percent: float | None
    size: int
    # What can be taken of that now.
    free: int


class PoolUse(Row):
    """How full one part of a thin pool is, and how it gets more room."""

    part: PoolPart
    percent: float
    advice: str


class Explanation(Row):
    class_name: str = msgspec.field(name="class")
    layout: str | None
    volume_group: str
    total: int
    available: int
    note: str | None
    raw: int = 0
    parts: Account = msgspec.field(default_factory=lambda: dict.fromkeys(Part, 0))
    legs: list[Leg] = msgspec.field(default_factory=list)
    # The disks of a thin class's pool, and those of the group that the class cannot use.
    pool_disks: list[str] = msgspec.field(default_factory=list)
    unused_disks: list[str] = msgspec.field(default_factory=list)
    # Those that it would use, if LVM were allowed to allocate on them.
    closed_disks: list[str] = msgspec.field(default_factory=list)
    # And those that are on the drive of another of its disks.
    extra_partitions: list[str] = msgspec.field(default_factory=list)
    # Other classes on the same disks or pool.
    shares_with: list[str] = msgspec.field(default_factory=list)
    # How the group is divided. Empty if none of its classes has a share.
    shares: list[Portion] = msgspec.field(default_factory=list)
    # Empty unless the class has a thin pool that is active.
    pool_use: list[PoolUse] = msgspec.field(default_factory=list)
    with_added_disks: "Explanation | None" = None


def explain(
    group: Group, inventory: Inventory | None, name: str, more_disks: Sequence[int] = ()
) -> Explanation:
    """`more_disks` are sizes in bytes."""
    row, settings = class_row(group, inventory, name), group.classes[name]
    result = Explanation(
        class_name=name,
        layout=row.layout,
        volume_group=group.name,
        total=row.total,
        available=row.available,
        note=row.note,
    )
    if inventory is None:
        return result
    capacity = capacity_in(group, inventory, name, inventory.half_built)
    inventory = group.projected(inventory)
    vg = inventory.vg
    deleted = (volume for volume in inventory.of_class(name) if volume.record.deleted)
    wiping = sum(volume.size_bytes for volume in deleted if volume.record.layout == row.layout)
    result.shares_with = list(rivals_of(vg, group.classes, name))
    result.shares = _portions(group, inventory)
    if isinstance(capacity.basis, ThickLedger):
        disks = [vg.disks[uuid] for uuid in capacity.basis.pool.disks]
        result.raw = sum(_size_of(vg, disk) for disk in disks)
        result.parts = thick_account(
            capacity.basis, capacity.figures, result.raw, sum(d.extents for d in disks), wiping
        )
        result.legs = _legs(vg, capacity.basis)
        result.unused_disks = sorted(disk.name for disk in vg.disks.values() if disk not in disks)
        result.closed_disks = closed_disks(vg, settings)
        result.extra_partitions = sorted(disk.name for disk in extra_partitions(vg, settings))
    elif isinstance(capacity.basis, ThinPool) and isinstance(settings.layout, Thin):
        result.raw = capacity.basis.size_bytes
        result.parts = thin_account(settings, settings.layout, capacity.basis, capacity.figures, wiping)
        result.pool_disks = sorted(
            vg.disks[uuid].name for uuid in backend_of(settings).pool_disks(vg, settings)
        )
        result.pool_use = _pool_use(vg, settings)
    if more_disks:
        result.with_added_disks = explain(group, Inventory(_with_disks(vg, settings, more_disks)), name)
    return result


def _pool_use(vg: VolumeGroup, settings: StorageClass) -> list[PoolUse]:
    if (pool := backend_of(settings).pool_of(vg, settings)) is None:
        return []
    percents: dict[PoolPart, float | None] = {"data": pool.data_percent, "metadata": pool.metadata_percent}
    return [
        PoolUse(part=part, percent=percent, advice=pool_advice.for_room(pool, part, bool(settings.share)))
        for part, percent in percents.items()
        if percent is not None
    ]


def _portions(group: Group, inventory: Inventory) -> list[Portion]:
    division = division_of(inventory, group.classes, inventory.half_built)
    if division is None:
        return []

    def portion(names: list[str], share: Percent | None, budget: Budget) -> Portion:
        size, free = (each.total() * inventory.vg.extent_bytes for each in (budget.extents, budget.left))
        return Portion(classes=names, percent=float(share.percent) if share else None, size=size, free=free)

    others = [
        name for name, each in group.classes.items() if not each.share and not isinstance(each.layout, Thin)
    ]
    own = [portion([n], each.share, division.by_class[n]) for n, each in group.classes.items() if each.share]
    return [*own, portion(others, None, division.rest)]


def _size_of(vg: VolumeGroup, disk: Disk) -> int:
    return max(disk.size_bytes, disk.extents * vg.extent_bytes)


def _legs(vg: VolumeGroup, ledger: ThickLedger) -> list[Leg]:
    pool, extent = ledger.pool, vg.extent_bytes
    usable, free = usable_extents(pool, ledger.shares), per_disk(pool.offered)
    astray = pool.not_foreign - usable
    whole = (pool.budget.whole if pool.budget else pool.not_foreign) - astray
    ours = per_disk(run for volume in pool.volumes for run in volume.runs) - astray
    shared = usable - ours - free
    sizes, legs = leg_sizes(pool, ledger.layout, ledger.shares), []
    for share, size in zip(ledger.shares, sizes, strict=True):
        excess = size - min(sizes)
        uses: list[DiskUse] = []
        # No extent is stranded in particular, so the leg's last free ones are shown as such.
        for disk in sorted((vg.disks[uuid] for uuid in share), key=lambda disk: disk.name, reverse=True):
            uuid = disk.uuid
            stranded = min(excess, free[uuid])
            excess -= stranded
            use = DiskUse(
                path=disk.name,
                size=_size_of(vg, disk),
                labels=_size_of(vg, disk) - disk.extents * extent,
                foreign=(disk.extents - whole[uuid]) * extent,
                outside=(whole[uuid] - ours[uuid] - shared[uuid] - free[uuid]) * extent,
                shared=shared[uuid] * extent,
                ours=ours[uuid] * extent,
                free=(free[uuid] - stranded) * extent,
                stranded=stranded * extent,
            )
            uses.insert(0, use)
        legs.append(Leg(size=size * extent, disks=uses))
    return legs


def _with_disks(vg: VolumeGroup, settings: StorageClass, sizes: Sequence[int]) -> VolumeGroup:
    disks = dict(vg.disks)
    tags = frozenset(filter(None, [settings.disk_tag]))
    for number, size in enumerate(sizes, start=1):
        name, extents = f"new disk {number}", (size - LABEL_BYTES) // vg.extent_bytes
        if extents < 1:
            least = LABEL_BYTES + vg.extent_bytes
            raise InvalidRequest(
                f"a disk of {size} bytes is too small: it takes {least}. Is a unit missing, as in 100Gi?"
            )
        disks[name] = Disk(name, name, tags, True, False, (Run(name, 0, extents),), extents, size)
    return replace(vg, disks=disks)
