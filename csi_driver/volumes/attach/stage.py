"""Staging: activating a volume, formatting it if it has never been used, and mounting it once."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from csi_driver.classes import backend_under
from csi_driver.engine import Runner, Writer
from csi_driver.errors import Conflict, HeadroomError, InvalidRequest, ProgramFailed, WrongState
from csi_driver.health import filesystem_health
from csi_driver.health.conditions import combined
from csi_driver.host import mapper, mount_table, mounts
from csi_driver.host.filesystems import FILESYSTEMS, Filesystem
from csi_driver.host.mount_table import Mount
from csi_driver.metadata import RAW, Kind
from csi_driver.node import Node, Pending, Volume
from csi_driver.volumes import info
from csi_driver.volumes.attach import attachments, ceilings, encryption, layers, mkfs
from csi_driver.volumes.attach.access import Access, mismatch
from csi_driver.volumes.attach.attachments import STAGED_NODE
from csi_driver.volumes.attach.encryption import Passphrases

log = logging.getLogger(__name__)


def stage(runner: Runner, id_: str, path: Path, access: Access, passphrases: Passphrases) -> None:
    with runner.node.operations.locks.hold(id_):
        volume = runner.node.jobs.retry(lambda: _activatable(runner.node, id_))
        path, kind = attachments.real(path), access.resolved(volume.record)
        encryption.require(volume, passphrases)
        ceilings.require(volume)
        if _still_staged(volume, path, kind, access):
            if volume.record.is_encrypted:  # The passphrase may be a new one.
                _top(runner.node, volume, runner.writer.open_device(volume), passphrases)
            ceilings.impose(volume)
        else:
            _refuse_taken(volume, path, kind)
            if any(volume.record.ceilings):  # They are still there if it was unmounted by someone else.
                ceilings.remove(id_)
            encryption.close_left_open(volume)
            attachments.make_point(path, is_file=False)
            with _undone_on_failure(id_):
                if kind == RAW:
                    _stage_raw(runner, volume, path, passphrases)
                else:
                    volume = _stage_filesystem(runner, volume, path, access, passphrases)
        if kind != RAW and not access.read_only:
            with ceilings.lifted(volume):
                _prepare(runner.writer, volume, FILESYSTEMS[kind], path)


def _prepare(writer: Writer, volume: Volume, filesystem: Filesystem, path: Path) -> None:
    volume = mkfs.set_root_mode(writer, volume, path)
    try:
        mkfs.fill(writer, volume, filesystem, path)
    except (ProgramFailed, WrongState) as error:  # Its data matters more. The next stage tries again.
        log.warning("%s is staged, but its filesystem does not fill it: %s", volume.id, error)
    info.keep_file(volume, path)


@contextmanager
def _undone_on_failure(id_: str) -> Iterator[None]:
    """No unstage follows a stage that has failed, so the key would stay in the kernel."""
    try:
        yield
    except (HeadroomError, OSError):
        with suppress(HeadroomError, OSError):
            ceilings.remove(id_)
            layers.close_unused(id_)
        raise


def _top(node: Node, volume: Volume, device: mapper.Mapping, passphrases: Passphrases) -> tuple[Path, bool]:
    """The device to give to its user, and whether that is known to hold nothing."""
    is_new = encryption.unlock(volume, device.path, passphrases, node.class_of(volume))
    return layers.top(volume, device).path, is_new


def _activatable(node: Node, id_: str) -> Volume:
    """LVM activates no volume whose snapshot is on a missing disk. That copy fails, and gives it up."""
    volume = node.lookup.get(id_, Kind.VOLUME, fresh=True)
    missing = set(volume.vg.missing_disks)
    if missing and not mapper.is_live(volume.lv.device_name):
        for snapshot in node.group_of(volume).cache.require().classic_snapshots_of(volume):
            if missing & snapshot.vg.disks_under(snapshot.lv):
                raise Pending(f"a temporary snapshot of {id_} is on a missing disk, and is being removed")
    return volume


def _still_staged(volume: Volume, path: Path, kind: str, access: Access) -> Mount | None:
    """The mount of an earlier call. One that is of no use any more is taken down, if nothing else has it."""
    attachments.unmount(path / STAGED_NODE, lambda _: False)
    mount = attachments.mount_at(path, volume.id)
    if mount is None:
        return None
    if (RAW if mount.is_node else mount.fs_type) != kind:
        raise Conflict(f"{volume.id} is staged at {str(path)!r}, but not as {kind}")
    if kind != RAW and mount.read_only != access.read_only:
        raise Conflict(
            f"{volume.id} is staged at {str(path)!r} {'read-only' if mount.read_only else 'writable'}"
        )
    if filesystem_health.of_mount(mount).is_dead and all(
        other.site == mount.site for other in attachments.mounts_of(volume.id)
    ):
        log.warning("mounting %s anew, as its filesystem has stopped", volume.id)
        attachments.unmount(path, lambda each: each.site == mount.site)
        return None
    return mount


def _refuse_taken(volume: Volume, path: Path, kind: str) -> None:
    if mount_table.at(path) or mount_table.at(path / STAGED_NODE):
        raise Conflict(f"something else is mounted at {str(path)!r}")
    for other in attachments.mounts_of(volume.id):
        if other.is_node != (kind == RAW):
            raise WrongState(f"{volume.id} is in use at {str(other.point)!r}, and not as {kind}")
    if problem := mismatch(kind, volume.record, volume.size_bytes):
        raise WrongState(problem)


def _stage_raw(runner: Runner, volume: Volume, path: Path, passphrases: Passphrases) -> None:
    device, _ = _top(runner.node, volume, runner.writer.open_device(volume, for_sole_use=True), passphrases)
    # Its user may write anything, so it is no longer blank, nor known to hold the filesystem that it did.
    runner.writer.update(volume, content=RAW)
    attachments.make_point(path / STAGED_NODE, is_file=True)
    ceilings.impose(volume)
    mounts.bind(device, path / STAGED_NODE)


def _stage_filesystem(
    runner: Runner, volume: Volume, path: Path, access: Access, passphrases: Passphrases
) -> Volume:
    node, filesystem = runner.node, FILESYSTEMS[access.resolved(volume.record)]
    bottom = runner.writer.open_device(volume, for_sole_use=True)
    below = combined(backend_under(volume.lv).conditions(volume.vg, volume.lv, node.class_of(volume)))
    try:
        device, is_new = _top(node, volume, bottom, passphrases)
        volume = mkfs.ensure(runner.writer, volume, device, filesystem, is_new)
        # A repair writes, so it needs a device that works.
        may_repair = below.level != "error" and not access.read_only and not attachments.mounts_of(volume.id)
        if may_repair and not filesystem.repair(device):
            raise WrongState(
                f"{volume.id} has damage that needs a person. {mkfs.repair_advice(volume, filesystem)}"
            )
        ceilings.impose(volume)
        with ceilings.lifted(volume):  # A mount may replay a long journal.
            _mount(volume, device, path, filesystem, access)
    except (ProgramFailed, WrongState, InvalidRequest, OSError) as error:
        # With its device in trouble the filesystem only seems damaged, and a repair could make it so.
        volume = node.group_of(volume).cache.reread(volume.id)
        below = combined(backend_under(volume.lv).conditions(volume.vg, volume.lv, node.class_of(volume)))
        if below.level == "error":
            raise WrongState(f"{volume.id} cannot be mounted: {below}") from error
        raise
    return volume


def _mount(volume: Volume, device: Path, path: Path, filesystem: Filesystem, access: Access) -> None:
    options = (*access.options, *filesystem.mount_options, "ro" if access.read_only else "rw")
    try:
        mounts.mount(device, path, filesystem.name, options)
    except mounts.Refused as error:
        advice = mkfs.mount_advice(volume, device, filesystem)
        if access.options and isinstance(error, mounts.Invalid):
            raise InvalidRequest(
                f"the kernel refused the mount flags, or else the {filesystem.name} filesystem; its log says "
                f"which. For the filesystem: {advice}"
            ) from None
        raise WrongState(
            f"the kernel refused the {filesystem.name} of {volume.id} ({error}); its log says why. {advice}"
        ) from None
