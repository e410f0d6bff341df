"""Publishing: giving a staged volume to a workload."""

from pathlib import Path

from csi_driver.engine import Runner
from csi_driver.errors import Conflict, WrongState
from csi_driver.health import filesystem_health
from csi_driver.host import mount_table, mounts
from csi_driver.metadata import RAW, Kind
from csi_driver.volumes import info
from csi_driver.volumes.attach import attachments, ceilings, layers, loops
from csi_driver.volumes.attach.access import Access
from csi_driver.volumes.attach.layers import Use


def publish(runner: Runner, id_: str, staging: Path | None, target: Path, access: Access) -> None:
    with runner.node.operations.locks.hold(id_):
        volume = runner.node.lookup.get(id_, Kind.VOLUME)
        target, kind = attachments.real(target), access.resolved(volume.record)
        staged = attachments.mount_at(attachments.real(staging), id_) if staging else None
        read_only = access.read_only or bool(staged and not staged.is_node and staged.read_only)
        if mount := mount_table.at(target):
            same = (RAW if mount.is_node else mount.fs_type) == kind and mount.read_only == read_only
            if not (attachments.belongs(mount, id_) and same):
                raise Conflict(f"{str(target)!r} holds another volume, or this one published in another way")
            loops.expect(runner.node, target)
            return
        if staged is None or (RAW if staged.is_node else staged.fs_type) != kind:
            raise WrongState(f"{id_} is not staged as {kind} at staging_target_path")
        if (state := filesystem_health.of_mount(staged)).is_dead:
            raise WrongState(f"{id_} cannot be published: {state.condition(volume)}")
        if access.exclusive:
            for other in attachments.mounts_of(id_):
                if other.site != staged.site:
                    raise WrongState(f"{id_} has a single writer, at {str(other.point)!r}")
        attachments.make_point(target, is_file=staged.is_node)
        if not staged.is_node:
            if volume.record.info_file and not staged.read_only:
                with ceilings.lifted(volume):
                    info.keep_file(volume, staged.point)
            mounts.bind(staged, target, access.options, read_only)
        else:
            # Not the staged node, which cannot be bound again if it has been replaced in /dev.
            device, use = runner.writer.open_device(volume), Use.RAW_READ_ONLY if read_only else Use.NORMAL
            mounts.bind(layers.top(volume, device, use).path, target, read_only=read_only)
            loops.expect(runner.node, target)
