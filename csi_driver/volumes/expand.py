"""Growing a volume, and the filesystem on it."""

from pathlib import Path

from csi_driver.capacity import SizeRange
from csi_driver.classes import backend_of, capacity_in
from csi_driver.classes.space import Space
from csi_driver.engine import Runner, Writer
from csi_driver.errors import NotFound, OutOfRange, WrongState
from csi_driver.host import mount_table
from csi_driver.host.filesystems import FILESYSTEMS
from csi_driver.host.mount_table import Mount
from csi_driver.lvm import redundancy
from csi_driver.metadata import Kind
from csi_driver.node import Group, Pending, Volume
from csi_driver.volumes import info
from csi_driver.volumes.attach import attachments, ceilings, layers, mkfs

_MEANWHILE = "The volume works at its present size"


def expand(runner: Runner, id_: str, sizes: SizeRange) -> Volume:
    """Wherever it is mounted, if anywhere. Otherwise its filesystem grows when it is next staged. Between two
    tries the volume is not locked, so a growth that waits keeps no pod from mounting it."""

    def attempt() -> Volume:
        with runner.node.operations.locks.hold(id_):
            return _with_filesystem(runner, runner.node.lookup.get(id_, Kind.VOLUME), sizes)

    return runner.node.jobs.retry(attempt)


def expand_at(runner: Runner, id_: str, path: Path, staging: Path | None, sizes: SizeRange) -> Volume:
    """After any error but `WrongState`, the kubelet mounts the volume for no new pod until it has grown or
    the request is lowered, and a request cannot be lowered to the present size. So what lasts is
    `WrongState`, unless a smaller growth would do. The kubelet then asks again when it next mounts it."""

    def attempt() -> Volume:
        volume = runner.node.lookup.get(id_, Kind.VOLUME)
        # For a raw block volume, the kubelet may give the path of a pod that has left.
        if not any(attachments.mount_at(attachments.real(each), id_) for each in (path, staging) if each):
            raise NotFound(f"{id_} is not mounted at {str(path)!r}")
        if not any(map(_can_grow_at, attachments.mounts_of(id_))):
            raise WrongState(f"{id_} is staged read-only, so its filesystem cannot grow")
        return _with_filesystem(runner, volume, sizes)

    with runner.node.operations.locks.hold(id_):
        return runner.node.jobs.retry(attempt)


def _with_filesystem(runner: Runner, volume: Volume, sizes: SizeRange) -> Volume:
    mount = next(filter(_can_grow_at, attachments.mounts_of(volume.id)), None)
    filesystem = FILESYSTEMS.get(mount.fs_type if mount and not mount.is_node else volume.record.content)
    is_sound = volume.lv.active is not None and not volume.vg.missing_disks
    if sizes.required > volume.size_bytes and is_sound and not mount:
        # LVM grows no array that is inactive, as after a reboot. To start one without a leg makes that stale.
        runner.writer.open_device(volume)
    if sizes.required > volume.size_bytes and filesystem and volume.data_device():
        with ceilings.lifted(volume):
            mkfs.require_growable(runner.writer, volume, filesystem, sizes.required)
    volume = _grow(runner, runner.node.group_of(volume), volume.id, sizes)
    with ceilings.lifted(volume):
        layers.grow(runner.writer, volume)
        if filesystem and mount and not mount.is_node:
            mkfs.fill(runner.writer, volume, filesystem, mount.point)
            info.keep_file(volume, mount.point)
    return volume


def _can_grow_at(mount: Mount) -> bool:
    """Not at a pod's read-only mount, at one that another covers, or at that of a single file."""
    if mount.read_only or mount.is_node:
        return not mount.read_only
    return mount_table.at(mount.point) == mount and not mount.point.is_file()


def _grow(runner: Runner, group: Group, id_: str, sizes: SizeRange) -> Volume:
    with group.lock.held():
        inventory = runner.settle(group) or group.cache.require()
        volume = inventory.get(id_) or group.cache.reread(id_)
        name, settings = volume.record.class_name, runner.node.class_of(volume)
        if sizes.required <= volume.size_bytes:
            if not sizes.admits(volume.size_bytes):
                raise OutOfRange(
                    f"{id_} has {volume.size_bytes} bytes, which is above the limit; nothing shrinks"
                )
            if not volume.vg.missing_disks:
                runner.writer.finish_growth(volume.lv)
            # The call that grew it may have been cut off before it could record the request.
            step = capacity_in(group, inventory, name).figures.step if settings else 0
            if sizes.required > max(volume.size_bytes - step, volume.record.requested_bytes):
                return runner.writer.update(volume, requested_bytes=sizes.short_of(volume.size_bytes))
            return volume
        if settings is None:
            raise WrongState(f"class {name} is no longer configured on group {group.name}")
        figures = capacity_in(group, inventory, name).figures
        if not figures.step:
            raise WrongState(f"class {name}: {figures}")
        size = sizes.grant(figures.step)
        more, space = size - volume.size_bytes, Space(group, inventory, name, volume.hints, volume)
        try:
            capacity = space.require(lambda now: more <= now.figures.room, f"{more} more bytes", OutOfRange)
        except OutOfRange as error:
            if room := space.room_to_grow():
                advice = f"Lower the request to at most {volume.size_bytes + room} bytes, or free space"
                raise OutOfRange(f"{error}. {advice}") from None
            raise WrongState(f"{error}. {_MEANWHILE}") from None
        if inventory.classic_snapshots_of(volume):
            raise Pending(f"{id_} is being copied, and can grow once that ends")
        _require_legs(runner.writer, volume)
        with ceilings.lifted(volume):
            volume = backend_of(settings).grow(runner.context(group, inventory), capacity, volume, size)
        return runner.writer.update(volume, requested_bytes=sizes.short_of(size))


def _require_legs(writer: Writer, volume: Volume) -> None:
    """The new part of an array starts out of sync, which striped RAID bears only with all its legs."""
    if not all(volume.lv.legs):
        raise WrongState(f"{volume.id} lacks a leg, and can grow after `headroom replace missing NEW`")
    if volume.lv.segment_type.startswith("raid") and volume.lv.segment_type != "raid1":
        writer.open_device(volume)
        if any(part.lost for part in redundancy.examine(volume.vg, volume.lv).parts):
            raise WrongState(f"{volume.id} can grow once its lost leg has been rebuilt. {_MEANWHILE}")
