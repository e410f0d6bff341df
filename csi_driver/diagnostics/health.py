"""How a volume is: its condition, and how full. Also the condition of the storage under all volumes."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from csi_driver.classes import backend_of, backend_under
from csi_driver.config import StorageClass
from csi_driver.errors import HeadroomError, NotFound
from csi_driver.health import device_health, filesystem_health
from csi_driver.health.conditions import Condition, combined
from csi_driver.health.filesystem_health import FilesystemState
from csi_driver.host import mapper, mount_table
from csi_driver.host.mount_table import Mount
from csi_driver.lvm import VolumeGroup
from csi_driver.metadata import Kind
from csi_driver.node import Gone, Group, Node, Volume
from csi_driver.volumes.attach import attachments

GROUP_UNREACHABLE = "GroupUnreachable"


@dataclass(frozen=True)
class Usage:
    size_bytes: int
    # None for a raw block volume, or a filesystem that does not answer.
    filesystem: os.statvfs_result | None
    condition: Condition


class Examiner:
    """For a listing of many volumes: it reads the whole mount table, once."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def condition_of(self, volume: Volume) -> Condition:
        device = volume.data_device() if volume.record.is_encrypted else None
        mounts = self._mounts.get(device.uuid if device else volume.lv.device_uuid, ())
        return combined(_findings(self._node, volume, _state_of(mounts)))

    @cached_property
    def _mounts(self) -> dict[str, list[Mount]]:
        """By the UUID of their device, those that no other covers."""
        by_device = defaultdict(list)
        for mount in {mount.point: mount for mount in mount_table.table()}.values():
            if mount.device:
                by_device[mount.device.uuid].append(mount)
        return by_device


def _findings(node: Node, volume: Volume, filesystem: FilesystemState) -> Iterator[Condition]:
    yield from backend_under(volume.lv).conditions(volume.vg, volume.lv, node.class_of(volume))
    yield from device_health.of_layout(volume.lv, volume.record.layout)
    yield from device_health.of_class_disks(volume.vg, volume.lv, node.class_of(volume))
    if condition := filesystem.condition(volume):
        yield condition
    if mapper.is_suspended(volume.lv.device_name):
        yield Condition("ok", "suspended: its users wait until LVM, or whoever suspended it, resumes it")


def _state_of(mounts: Iterable[Mount]) -> FilesystemState:
    """A read-only mount does not show that errors have made its filesystem read-only."""
    mount = min(mounts, key=lambda each: each.read_only, default=None)
    return filesystem_health.of_mount(mount) if mount else FilesystemState.SOUND


def _filesystem_of(volume: Volume) -> FilesystemState:
    device = volume.data_device()
    return _state_of(mount_table.filesystems_on(device.number) if device else ())


def of_class_pool(vg: VolumeGroup, settings: StorageClass) -> Condition:
    pool = backend_of(settings).pool_of(vg, settings)
    return combined(backend_under(pool).conditions(vg, pool, settings) if pool else ())


def of_storage(node: Node) -> Iterator[Condition]:
    """What is wrong with the groups and thin pools. A node need not have each configured group."""
    for group in node.groups.values():
        trouble = _trouble_reading(group)
        if group.cache.last:
            for each in [trouble] if trouble else _of_group(group.cache.last.vg, group.classes.values()):
                yield replace(each, message=f"group {group.name}: {each.message}")


def _of_group(vg: VolumeGroup, classes: Iterable[StorageClass]) -> Iterator[Condition]:
    if trouble := device_health.of_group(vg):
        yield trouble
    for settings in classes:
        yield from of_class_pool(vg, settings).parts


def _trouble_reading(group: Group) -> Condition | None:
    """If there is none, `group.cache.last` is the group as it is now."""
    try:
        return None if group.cache.read(fresh=True) else _unreachable(Gone(group, None))
    except HeadroomError as error:
        return _unreachable(error)


def _unreachable(error: HeadroomError) -> Condition:
    return Condition("error", str(error), "Bring its disks back.", GROUP_UNREACHABLE)


def of_all_volumes(node: Node) -> list[tuple[Volume, Condition]]:
    """By ID. The volumes of a group that is away, or does not answer, are as they were last seen."""
    examiner, found = Examiner(node), []
    for group in node.groups.values():
        trouble = _trouble_reading(group)
        for volume in group.cache.last.volumes.values() if group.cache.last else ():
            if volume.record.kind is Kind.VOLUME and volume.visible:
                found.append((volume, trouble or examiner.condition_of(volume)))
    return sorted(found, key=lambda pair: pair[0].id)


def examine(node: Node, id_: str) -> tuple[Volume, Condition]:
    volume, trouble = _look_up(node, id_)
    return volume, trouble or combined(_findings(node, volume, _filesystem_of(volume)))


def usage(node: Node, id_: str, path: Path) -> Usage:
    volume, trouble = _look_up(node, id_)
    mount = attachments.mount_at(attachments.real(path), id_)
    if mount is None:
        raise NotFound(f"{id_} is not mounted at {str(path)!r}")
    state = filesystem_health.of_mount(mount)
    answers = state is not FilesystemState.SHUT_DOWN and not mount.is_node
    if mount.read_only and not mount.is_node:
        state = _filesystem_of(volume)
    condition = trouble or combined(_findings(node, volume, state))
    return Usage(volume.size_bytes, os.statvfs(mount.point) if answers else None, condition)


def _look_up(node: Node, id_: str) -> tuple[Volume, Condition | None]:
    """The volume of a group that is away is as it was last seen, and has that for its condition."""
    try:
        return node.lookup.get(id_, Kind.VOLUME, fresh=True), None
    except Gone as gone:
        if gone.volume is None or not gone.volume.visible:
            raise
        return gone.volume, _unreachable(gone)
