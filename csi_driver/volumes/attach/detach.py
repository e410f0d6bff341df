"""Unpublishing and unstaging. Both succeed for a volume that is gone, or its pod would never end."""

from pathlib import Path

from csi_driver.errors import NotFound
from csi_driver.host import mount_table
from csi_driver.host.mount_table import Mount
from csi_driver.metadata import ids, volume_tags
from csi_driver.node import Node
from csi_driver.volumes.attach import attachments, ceilings, layers
from csi_driver.volumes.attach.attachments import STAGED_NODE


def unpublish(node: Node, id_: str, target: Path) -> None:
    with node.operations.locks.hold(id_):
        target = attachments.real(target)
        _unmount(node, id_, target)
        layers.close_unused(id_)
        attachments.remove_point(target)


def unstage(node: Node, id_: str, path: Path) -> None:
    """The volume stays active, so that a RAID volume goes on syncing and can tell of its health."""
    with node.operations.locks.hold(id_):
        path = attachments.real(path)
        _unmount(node, id_, path)
        if not mount_table.at(path):
            _unmount(node, id_, path / STAGED_NODE)
            attachments.remove_point(path / STAGED_NODE)
        ceilings.remove(id_)
        layers.close_unused(id_)


def _unmount(node: Node, id_: str, path: Path) -> None:
    if ids.kind_of(id_) is not ids.Kind.VOLUME:
        raise NotFound(f"there is no volume {id_!r} on this node")
    attachments.unmount(path, lambda mount: attachments.belongs(mount, id_) or _is_renamed(node, id_, mount))


def _is_renamed(node: Node, id_: str, mount: Mount) -> bool:
    """A renamed volume is no longer ours, but still has its ID in a tag. Only for this is LVM asked."""
    if mount.device is None or not mount.device.uuid.startswith("LVM-"):
        return False
    for group in node.groups.values():
        uuid = group.cache.last.vg.uuid.replace("-", "") if group.cache.last else ""
        is_in_it = mount.device.uuid.startswith(f"LVM-{uuid}")
        if is_in_it and (inventory := group.cache.read() or group.cache.last):
            for lv in inventory.vg.volumes.values():
                if lv.device_uuid == mount.device.uuid:
                    return volume_tags.id_tag(id_) in lv.tags
    return False
