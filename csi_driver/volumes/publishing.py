"""Publishing: giving a staged volume to a workload."""

from pathlib import Path

from csi_driver.errors import Conflict, WrongState
from csi_driver.host import mapper, mounts
from csi_driver.lvm import commands
from csi_driver.volumes import attachments, info
from csi_driver.volumes.access import Access
from csi_driver.volumes.ids import Kind
from csi_driver.volumes.records import RAW
from csi_driver.volumes.store import Store


def publish(store: Store, id_: str, staging: Path | None, target: Path, access: Access) -> None:
    with store.claims.hold(id_):
        volume = store.get(id_, Kind.VOLUME)
        target, kind = attachments.real(target), access.resolved(volume.record)
        staged = attachments.mount_at(attachments.real(staging), id_) if staging else None
        read_only = access.read_only or bool(staged and not staged.is_node and staged.read_only)
        if mount := mounts.at(target):
            same = (RAW if mount.is_node else mount.fs_type) == kind and mount.read_only == read_only
            if not (attachments.belongs(mount, id_) and same):
                raise Conflict(f"{str(target)!r} holds another volume, or this one published in another way")
            return
        if staged is None or (RAW if staged.is_node else staged.fs_type) != kind:
            raise WrongState(f"{id_} is not staged as {kind} at staging_target_path")
        if access.exclusive:
            for other in attachments.mounts_of(id_):
                if other.point != staged.point:
                    raise WrongState(f"{id_} has a single writer, at {str(other.point)!r}")
        attachments.make_point(target, is_file=staged.is_node)
        if not staged.is_node:
            if not staged.read_only:
                info.keep_file(volume, staged.point)
            mounts.bind(staged, target, access.options, read_only)
        elif read_only:
            view = mapper.ensure_read_only_view(commands.open_device(volume.lv), attachments.view_name(id_))
            mounts.bind(view, target, read_only=True)
        else:
            mounts.bind(staged.point, target)


def unpublish(store: Store, id_: str, target: Path) -> None:
    with store.claims.hold(id_):
        target = attachments.real(target)
        if not attachments.unmount(target, id_):
            store.get(id_, Kind.VOLUME)
        attachments.drop_view(id_)
        attachments.remove_point(target)
