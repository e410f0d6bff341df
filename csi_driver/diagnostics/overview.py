"""The classes and the volumes of a node, as an operator lists them. Nothing here changes anything."""

from datetime import UTC, datetime

import msgspec

from csi_driver.capacity import NO_HINTS, Figures, Hints, layout_of
from csi_driver.classes import backend_of, hint_rules, space
from csi_driver.classes.space import figures_in
from csi_driver.classes.thin import pool_sites, sized_pools
from csi_driver.classes.thin.pool_sites import PoolChange
from csi_driver.diagnostics import health
from csi_driver.errors import HeadroomError
from csi_driver.host import serials, targets
from csi_driver.lvm import Disk, VolumeGroup
from csi_driver.metadata import Kind, State
from csi_driver.node import Group, Inventory, Node, Volume
from csi_driver.volumes import volume_names
from csi_driver.volumes.copy.copy_job import Copy
from csi_driver.volumes.wipe.wipe_job import WipeVolume
from csi_driver.work.due import read_settled


class Row(msgspec.Struct, rename="camel", kw_only=True):
    """Its JSON is public: keys are added, and never renamed. Sizes are in bytes."""


class ClassRow(Row):
    class_name: str = msgspec.field(name="class")
    total: int
    available: int
    volumes: int
    # A running driver does not tell these.
    snapshots: int | None = None
    max_volumes: int | None = None
    layout: str | None = None
    volume_group: str | None = None
    # Why nothing is available, or why the figures will change.
    note: str | None = None


class DiskRow(Row):
    path: str
    uuid: str
    serials: list[str]
    # Where an absent disk was, if that is known.
    last_path: str | None = None


class Progress(Row):
    # `wipe`, `copy` or `sync`.
    of: str
    percent: float


class VolumeRow(Row):
    id: str
    kind: str
    name: str
    namespace: str | None
    claim: str | None
    class_name: str = msgspec.field(name="class")
    size: int
    volume_group: str
    disks: list[DiskRow]
    state: str
    health: str
    abnormal: bool
    progress: Progress | None
    encrypted: bool
    # What an active thin volume has in its pool, with the blocks that it shares with its snapshots.
    used: int | None
    # The ID that it was copied from, and the claim of that while it is in the same group.
    source: str | None
    source_claim: str | None
    # For a snapshot, the moment that it holds.
    taken: datetime | None
    # None where it is not known, and for what is not a whole volume.
    orphan: bool | None = None


def class_row(group: Group, inventory: Inventory | None, name: str) -> ClassRow:
    figures, settings = space.figures_in(group, inventory, name), group.classes[name]
    notes = [figures.obstacle] if figures.obstacle else []
    if inventory and (pools := sized_pools.to_come(inventory.vg, group.classes)):
        own_pool = backend_of(settings).pool_name(settings)
        in_shares = {backend_of(each).pool_name(each) for each in group.classes.values() if each.share}
        if own_pool is None and (foreign := [pool for pool in pools if pool not in in_shares]):
            notes.append(
                f"the driver has yet to create thin pool {', '.join(foreign)}, which takes from this group"
            )
        elif own_pool in pools:
            notes = [f"the driver has yet to create thin pool {own_pool}"]
    for work in pool_sites.due(inventory, group.classes) if inventory else ():
        if (work.class_name, work.change) == (name, PoolChange.GROW_DATA):
            more = work.site.more_data * work.site.step
            notes.append(f"the driver has yet to grow thin pool {work.pool} by {more} bytes")
    pool = backend_of(settings).pool_name(settings)
    if inventory and pool and (inventory.zeroes_for(pool) or inventory.zeroes_for(f"{pool}_tmeta")):
        notes.append(f"the driver has yet to grow thin pool {pool}, and zeroes its new extents first")
    kinds = [volume.record.kind for volume in inventory.of_class(name) if volume.visible] if inventory else []
    return ClassRow(
        class_name=name,
        total=figures.total,
        available=figures.available,
        volumes=kinds.count(Kind.VOLUME),
        snapshots=kinds.count(Kind.SNAPSHOT),
        max_volumes=settings.max_volumes,
        layout=layout_of(settings.layout).name,
        volume_group=group.name,
        note="; ".join(notes) or None,
    )


def class_rows(node: Node) -> list[ClassRow]:
    inventories = {name: group.cache.read() for name, group in node.groups.items()}
    return [
        class_row(node.groups[settings.volume_group], inventories[settings.volume_group], name)
        for name, settings in node.config.classes.items()
    ]


def volume_rows(node: Node) -> list[VolumeRow]:
    """Volumes and snapshots in every state. Temporary snapshots are left out."""
    rows, examiner = [], health.Examiner(node)
    for inventory in filter(None, (group.cache.read(report=True) for group in node.groups.values())):
        disks = disk_rows(inventory.vg)
        for volume in inventory.volumes.values():
            if volume.record.kind is not Kind.TEMPORARY:
                rows.append(volume_row(examiner, inventory, volume, disks))
    return sorted(
        rows, key=lambda row: (row.class_name, row.namespace or "", row.claim or "", row.name, row.id)
    )


def disk_rows(vg: VolumeGroup) -> dict[str, DiskRow]:
    return {uuid: _disk_row(disk) for uuid, disk in vg.disks.items()}


def _disk_row(disk: Disk) -> DiskRow:
    found = serials.of_device(disk.path)
    return DiskRow(path=disk.name, uuid=disk.uuid, serials=found, last_path=disk.last_path or None)


def volume_row(
    examiner: health.Examiner, inventory: Inventory, volume: Volume, disks: dict[str, DiskRow]
) -> VolumeRow:
    record, condition = volume.record, examiner.condition_of(volume)
    assert record.kind
    failed = record.state is State.FAILED
    return VolumeRow(
        id=volume.id,
        kind=record.kind.noun,
        name=record.name,
        namespace=record.namespace or None,
        claim=record.claim or None,
        class_name=record.class_name,
        size=volume.size_bytes,
        volume_group=volume.vg.name,
        disks=sorted((disks[uuid] for uuid in volume.vg.disks_under(volume.lv)), key=lambda disk: disk.path),
        state=record.state.value,
        health=f"the copy failed: {record.failure}" if failed else condition.message,
        abnormal=failed or condition.abnormal,
        progress=progress_of(inventory, volume),
        encrypted=record.is_encrypted,
        used=used_bytes(volume),
        source=record.source or None,
        source_claim=volume_names.claim_of_source(volume),
        taken=datetime.fromtimestamp(record.taken_ns // 10**9, UTC) if record.taken_ns else None,
    )


def used_bytes(volume: Volume) -> int | None:
    return targets.thin_bytes(volume.lv.device_name) if volume.lv.is_thin else None


def progress_of(inventory: Inventory, volume: Volume) -> Progress | None:
    record, sync = volume.record, volume.lv.sync_percent
    if record.deleted or record.state in (State.COPYING, State.COPIED):
        job = (WipeVolume if record.deleted else Copy)(volume.id)
        done = volume.lv.size_bytes - job.bytes_left(inventory)
        return Progress(of=job.kind, percent=round(100 * done / volume.lv.size_bytes, 2))
    return Progress(of="sync", percent=sync) if sync is not None and sync < 100 else None


def figures_of(node: Node, name: str, hints: Hints = NO_HINTS) -> Figures:
    """Fresh figures. Trouble is given as nothing available: on an error, callers keep their last answer."""
    settings = node.config.classes.get(name)
    if settings is None:
        return Figures()
    group = node.groups[settings.volume_group]
    try:
        inventory = read_settled(node, group)
    except HeadroomError as error:
        return group.figure_log.note(name, group.figure_log.last(name).blocked(str(error)))
    here = figures_in(group, inventory, name, hints)
    return here.blocked(reason) if hints and (reason := hint_rules.unmet(node, hints)) else here
