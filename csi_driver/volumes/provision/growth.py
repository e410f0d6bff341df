"""Growing a volume that is in use, and the filesystem on it."""

from pathlib import Path

from csi_driver.capacity.figures import SizeRange
from csi_driver.errors import Busy, NotFound, OutOfRange, WrongState
from csi_driver.host.filesystems import FILESYSTEMS
from csi_driver.lvm import activation, redundancy
from csi_driver.volumes.attach import attachments, formatting, layers
from csi_driver.volumes.backends import space
from csi_driver.volumes.backends.choosing import backend_of
from csi_driver.volumes.backends.class_capacity import capacity_of
from csi_driver.volumes.backends.interface import ClassCapacity
from csi_driver.volumes.reconcile.changes import reconcile
from csi_driver.volumes.state import info, writing
from csi_driver.volumes.state.group import Group
from csi_driver.volumes.state.ids import Kind
from csi_driver.volumes.state.inventory import Volume
from csi_driver.volumes.state.running_jobs import Pending
from csi_driver.volumes.state.store import Store


def expand(store: Store, id_: str, path: Path, staging: Path | None, sizes: SizeRange) -> Volume:
    with store.operations.locks.hold(id_):
        group = store.group_of(store.lookup.get(id_, Kind.VOLUME))
        mount = attachments.mount_at(attachments.real(path), id_)
        if mount is None and staging:
            # For a raw block volume, the kubelet may give the path of a pod that has left.
            mount = attachments.mount_at(attachments.real(staging), id_)
        if mount is None:
            raise NotFound(f"{id_} is not mounted at {str(path)!r}")
        writable = next((each for each in attachments.mounts_of(id_) if not each.read_only), None)
        if writable is None:
            raise WrongState(f"{id_} is staged read-only, so its filesystem cannot grow")
        volume = store.jobs.retry(lambda: _grow(store, group, id_, sizes))
        # Also in a retry, as the first call may have ended just after the growth.
        if volume.lv.segment_type == "raid10" and not volume.vg.missing_disks:
            with group.lock.held():
                activation.guard_raid10(volume.lv)
        layers.grow(volume)
        if not mount.is_node:
            formatting.fill(group, volume, FILESYSTEMS[mount.fs_type], writable.point)
            info.keep_file(volume, writable.point)
        return volume


def _grow(store: Store, group: Group, id_: str, sizes: SizeRange) -> Volume:
    with group.lock.held():
        inventory = reconcile(store, group) or group.cache.require()
        volume = inventory.get(id_) or group.cache.reread(id_)
        if sizes.required <= volume.size_bytes:
            if not sizes.admits(volume.size_bytes):
                raise OutOfRange(
                    f"{id_} has {volume.size_bytes} bytes, which is above the limit; nothing shrinks"
                )
            return volume
        name, settings = volume.record.class_name, store.class_of(volume)
        if settings is None:
            raise OutOfRange(f"class {name} is no longer configured on group {group.name}")
        figures = capacity_of(inventory, group.classes, name).figures
        if not figures.step:
            raise OutOfRange(f"class {name}: {figures}")
        size = sizes.grant(figures.step)
        more = size - volume.size_bytes

        def fits(capacity: ClassCapacity) -> bool:
            return more <= capacity.figures.room

        try:
            capacity = space.require(
                group, inventory, name, fits, f"{more} more bytes", OutOfRange, volume.hints, volume
            )
        except OutOfRange as error:
            # Kubernetes shows this text, and mounts the volume for no new pod until the request is met.
            most = volume.size_bytes + space.room_to_grow(group, inventory, volume)
            raise OutOfRange(f"{error}. Lower the request to at most {most} bytes, or free space") from None
        if inventory.classic_snapshots_of(volume):
            raise Pending(f"{id_} is being copied, and can grow once that ends")
        _require_legs(volume)
        # First, since a retry does nothing more once the volume has its size.
        volume = writing.update(group, volume, requested_bytes=sizes.short_of(size))
        return backend_of(settings).grow(group, capacity, volume, size)


def _require_legs(volume: Volume) -> None:
    """The new part of an array starts out of sync, which striped RAID bears only with all its legs."""
    if not all(volume.lv.legs):
        raise WrongState(f"{volume.id} lacks a leg, and can grow after `headroom replace missing NEW`")
    if volume.lv.segment_type.startswith("raid") and volume.lv.segment_type != "raid1":
        volume.open_device()
        if any(part.lost for part in redundancy.examine(volume.vg, volume.lv).parts):
            raise Busy(f"{volume.id} can grow once its lost leg has been rebuilt")
