"""How a volume is: its condition, and how full."""

import os
from dataclasses import dataclass
from pathlib import Path

from csi_driver.config import Thin
from csi_driver.errors import NotFound
from csi_driver.volumes import attachments
from csi_driver.volumes.ids import Kind
from csi_driver.volumes.inventory import Volume
from csi_driver.volumes.store import Gone, Store


@dataclass(frozen=True)
class Condition:
    abnormal: bool
    message: str


@dataclass(frozen=True)
class Usage:
    size_bytes: int
    # None for a raw block volume, or a filesystem that does not answer.
    filesystem: os.statvfs_result | None
    condition: Condition


def needs_report(volume: Volume) -> bool:
    """Whether the kernel knows more of its health than the metadata does."""
    return volume.lv.segment_type not in ("linear", "striped")


def examine(store: Store, id_: str) -> tuple[Volume, Condition]:
    try:
        volume = store.get(id_, Kind.VOLUME)
        if needs_report(volume):
            inventory = store.group_of(volume).read(report=True)
            volume = (inventory and inventory.get(id_)) or store.get(id_, Kind.VOLUME)
    except Gone as gone:
        if not gone.volume.visible:
            raise
        return gone.volume, Condition(True, str(gone))
    return volume, condition_of(store, volume)


def condition_of(store: Store, volume: Volume) -> Condition:
    lv, missing = volume.lv, set(volume.vg.missing_disks)
    lost = sum(any(run.disk in missing for run in leg) for leg in lv.legs)
    if lv.is_partial and lv.segment_type.startswith("raid") and lost < len(lv.legs):
        return Condition(True, f"degraded: {lost} of {len(lv.legs)} legs are on a missing disk")
    if lv.is_partial:
        return Condition(True, "partial: a device is gone, with some of the data")
    if lv.health:
        return Condition(True, f"degraded: LVM reports '{lv.health}'")
    if pool := volume.vg.volumes.get(lv.pool):
        settings = store.class_of(volume)
        thin = settings.layout if settings and isinstance(settings.layout, Thin) else Thin(lv.pool)
        for part, percent in (("data", pool.data_percent), ("metadata", pool.metadata_percent)):
            if percent is not None and percent >= thin.threshold:
                return Condition(True, f"thin pool {pool.name} is nearly full: its {part} is at {percent:g}%")
    if lv.sync_percent is not None and lv.sync_percent < 100:
        return Condition(False, f"syncing: {lv.sync_percent:g}% done")
    return Condition(False, "healthy")


def usage(store: Store, id_: str, path: Path) -> Usage:
    volume, condition = examine(store, id_)
    mount = attachments.mount_at(attachments.real(path), id_)
    if mount is None:
        raise NotFound(f"{id_} is not mounted at {str(path)!r}")
    if mount.is_node:
        return Usage(volume.size_bytes, None, condition)
    try:
        mount.point.stat()
        return Usage(volume.size_bytes, os.statvfs(mount.point), condition)
    except OSError as error:
        return Usage(
            volume.size_bytes, None, Condition(True, f"the filesystem does not answer: {error.strerror}")
        )
