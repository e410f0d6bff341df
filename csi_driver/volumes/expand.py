"""Growing a volume that is in use, and the filesystem on it.

After any error but `WrongState`, the kubelet mounts the volume for no new pod until it has grown or the
request is lowered, and a request cannot be lowered to the present size. So what lasts is `WrongState`, unless
a smaller growth would do. The kubelet then asks again when it next mounts the volume.
"""

from pathlib import Path

from csi_driver import writer
from csi_driver.capacity.figures import SizeRange
from csi_driver.classes import space
from csi_driver.classes.backend import ClassCapacity
from csi_driver.classes.backends import backend_of
from csi_driver.classes.capacity import capacity_of
from csi_driver.engine.runner import reconcile
from csi_driver.errors import NotFound, OutOfRange, WrongState
from csi_driver.host import mount_table
from csi_driver.host.filesystems import FILESYSTEMS
from csi_driver.host.mount_table import Mount
from csi_driver.lvm import redundancy
from csi_driver.lvm.changes import activation
from csi_driver.metadata.ids import Kind
from csi_driver.node.group import Group
from csi_driver.node.inventory import Inventory, Volume
from csi_driver.node.jobs import Pending
from csi_driver.node.node import Node
from csi_driver.volumes import info
from csi_driver.volumes.attach import attachments, ceilings, layers, mkfs

_UNTIL_MOUNTED = "The volume works at its present size. Once it can grow, restart its pod"


def expand(node: Node, id_: str, path: Path, staging: Path | None, sizes: SizeRange) -> Volume:
    with node.operations.locks.hold(id_):
        volume = node.lookup.get(id_, Kind.VOLUME)
        group = node.group_of(volume)
        mount = attachments.mount_at(attachments.real(path), id_)
        if mount is None and staging:
            # For a raw block volume, the kubelet may give the path of a pod that has left.
            mount = attachments.mount_at(attachments.real(staging), id_)
        if mount is None:
            raise NotFound(f"{id_} is not mounted at {str(path)!r}")
        writable = next(filter(_can_grow_at, attachments.mounts_of(id_)), None)
        if writable is None:
            raise WrongState(f"{id_} is staged read-only, so its filesystem cannot grow")
        if not mount.is_node and sizes.required > volume.size_bytes:
            with ceilings.lifted(volume):
                mkfs.require_growable(volume, FILESYSTEMS[mount.fs_type], sizes.required)
        volume = node.jobs.retry(lambda: _grow(node, group, id_, sizes))
        # Also in a retry, as the first call may have ended just after the growth.
        if volume.lv.segment_type == "raid10" and not volume.vg.missing_disks:
            with group.lock.held():
                activation.guard_raid10(volume.lv)
        with ceilings.lifted(volume):
            layers.grow(volume)
            if not mount.is_node:
                mkfs.fill(group, volume, FILESYSTEMS[mount.fs_type], writable.point)
                info.keep_file(volume, writable.point)
        return volume


def _can_grow_at(mount: Mount) -> bool:
    """Not at a pod's read-only mount, at one that another covers, or at that of a single file."""
    if mount.read_only or mount.is_node:
        return not mount.read_only
    return mount_table.at(mount.point) == mount and not mount.point.is_file()


def _grow(node: Node, group: Group, id_: str, sizes: SizeRange) -> Volume:
    with group.lock.held():
        inventory = reconcile(node, group) or group.cache.require()
        volume = inventory.get(id_) or group.cache.reread(id_)
        if sizes.required <= volume.size_bytes:
            if not sizes.admits(volume.size_bytes):
                raise OutOfRange(
                    f"{id_} has {volume.size_bytes} bytes, which is above the limit; nothing shrinks"
                )
            return _with_request(group, inventory, volume, sizes)
        name, settings = volume.record.class_name, node.class_of(volume)
        if settings is None:
            raise WrongState(f"class {name} is no longer configured on group {group.name}")
        figures = capacity_of(inventory, group.classes, name).figures
        if not figures.step:
            raise WrongState(f"class {name}: {figures}")
        size = sizes.grant(figures.step)
        more = size - volume.size_bytes

        def fits(capacity: ClassCapacity) -> bool:
            return more <= capacity.figures.room

        try:
            capacity = space.require(
                group, inventory, name, fits, f"{more} more bytes", OutOfRange, volume.hints, volume
            )
        except OutOfRange as error:
            if room := space.room_to_grow(group, inventory, volume):
                most = volume.size_bytes + room
                raise OutOfRange(
                    f"{error}. Lower the request to at most {most} bytes, or free space"
                ) from None
            raise WrongState(f"{error}. {_UNTIL_MOUNTED}") from None
        if inventory.classic_snapshots_of(volume):
            raise Pending(f"{id_} is being copied, and can grow once that ends")
        _require_legs(volume)
        with ceilings.lifted(volume):
            volume = backend_of(settings).grow(group, capacity, volume, size)
        return writer.update(group, volume, requested_bytes=sizes.short_of(size))


def _with_request(group: Group, inventory: Inventory, volume: Volume, sizes: SizeRange) -> Volume:
    """The call that grew the volume to its size may have been cut off before it could record the request."""
    name, size = volume.record.class_name, volume.size_bytes
    step = capacity_of(inventory, group.classes, name).figures.step if name in group.classes else 0
    if sizes.required > max(size - step, volume.record.requested_bytes):
        return writer.update(group, volume, requested_bytes=sizes.short_of(size))
    return volume


def _require_legs(volume: Volume) -> None:
    """The new part of an array starts out of sync, which striped RAID bears only with all its legs."""
    if not all(volume.lv.legs):
        raise WrongState(f"{volume.id} lacks a leg, and can grow after `headroom replace missing NEW`")
    if volume.lv.segment_type.startswith("raid") and volume.lv.segment_type != "raid1":
        volume.open_device()
        if any(part.lost for part in redundancy.examine(volume.vg, volume.lv).parts):
            raise WrongState(f"{volume.id} can grow once its lost leg has been rebuilt. {_UNTIL_MOUNTED}")
