"""Staging: activating a volume, formatting it if it has never been used, and mounting it once."""

from pathlib import Path

from csi_driver.errors import Conflict, WrongState
from csi_driver.host import filesystems, mounts
from csi_driver.host.filesystems import FILESYSTEMS, Filesystem
from csi_driver.lvm import commands
from csi_driver.volumes import attachments, growth, info
from csi_driver.volumes.access import Access, mismatch
from csi_driver.volumes.attachments import STAGED_NODE
from csi_driver.volumes.group import Group
from csi_driver.volumes.ids import Kind
from csi_driver.volumes.inventory import Volume
from csi_driver.volumes.records import BLANK, FORMATTING, RAW
from csi_driver.volumes.store import Store


def stage(store: Store, id_: str, path: Path, access: Access) -> None:
    with store.claims.hold(id_):
        volume = store.get(id_, Kind.VOLUME)
        group, path, kind = store.group_of(volume), attachments.real(path), access.resolved(volume.record)
        mount = attachments.mount_at(path, id_)
        if mount is None:
            _refuse_taken(volume, path, kind)
            if kind == RAW:
                _stage_raw(group, volume, path)
            else:
                volume = _stage_filesystem(group, volume, path, FILESYSTEMS[kind], access)
        elif (RAW if mount.is_node else mount.fs_type) != kind:
            raise Conflict(f"{id_} is staged at {str(path)!r}, but not as {kind}")
        elif kind != RAW and mount.read_only != access.read_only:
            raise Conflict(
                f"{id_} is staged at {str(path)!r} {'read-only' if mount.read_only else 'writable'}"
            )
        if kind != RAW and not access.read_only:
            growth.fill(group, volume, FILESYSTEMS[kind], path)
            info.keep_file(volume, path)


def _refuse_taken(volume: Volume, path: Path, kind: str) -> None:
    if mounts.at(path) or mounts.at(path / STAGED_NODE):
        raise Conflict(f"something else is mounted at {str(path)!r}")
    for other in attachments.mounts_of(volume.id):
        if other.is_node != (kind == RAW):
            raise WrongState(f"{volume.id} is in use at {str(other.point)!r}, and not as {kind}")
    if problem := mismatch(kind, volume.record, volume.size_bytes):
        raise WrongState(problem)


def _stage_raw(group: Group, volume: Volume, path: Path) -> None:
    attachments.make_point(path, is_file=False)
    device = commands.open_device(volume.lv)
    # Its user may write anything, so it is no longer blank, nor known to hold the filesystem that it did.
    group.update(volume, content=RAW)
    attachments.make_point(path / STAGED_NODE, is_file=True)
    mounts.bind(device.path, path / STAGED_NODE)


def _stage_filesystem(
    group: Group, volume: Volume, path: Path, filesystem: Filesystem, access: Access
) -> Volume:
    attachments.make_point(path, is_file=False)
    device = commands.open_device(volume.lv).path
    content = volume.record.content
    found = None if content == FORMATTING else filesystems.probe(device)
    if content in (BLANK, FORMATTING) and found is None:
        volume = group.update(volume, content=FORMATTING)
        filesystem.make(device, volume.size_bytes)
        volume = group.update(volume, content=filesystem.name, filled_bytes=volume.size_bytes, twin=False)
    elif found != filesystem.name:
        raise WrongState(
            f"{volume.id} has been used, so it will not be formatted, "
            f"and holds {found or 'no filesystem that can be found'} where {filesystem.name} was asked for"
        )
    else:
        if volume.record.twin:
            filesystem.set_apart(device)
        volume = group.update(volume, content=filesystem.name, twin=False)
    own = (*filesystem.mount_options, "ro" if access.read_only else "rw")
    mounts.mount(device, path, filesystem.name, access.options, own)
    return volume


def unstage(store: Store, id_: str, path: Path) -> None:
    """The volume stays active, so that a RAID volume goes on syncing and can tell of its health."""
    with store.claims.hold(id_):
        path = attachments.real(path)
        if not (attachments.unmount(path, id_) or attachments.unmount(path / STAGED_NODE, id_)):
            store.get(id_, Kind.VOLUME)
        if not mounts.at(path):
            attachments.remove_point(path / STAGED_NODE)
        attachments.drop_view(id_)
