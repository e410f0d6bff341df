"""What a listed group does about its own disks: it tags them, and uses the room of an enlarged one."""

import logging

from csi_driver.config import TaggedDisks
from csi_driver.engine import Writer
from csi_driver.host import devices
from csi_driver.lvm import VolumeGroup
from csi_driver.node import Group

log = logging.getLogger(__name__)


def lacking_tags(group: Group, vg: VolumeGroup) -> dict[str, set[str]]:
    """By UUID, the tags that its patterns give each disk, and that it does not have. None is ever removed."""
    entries = [each for each in group.settings.disks if isinstance(each, TaggedDisks)]
    matched = [(each.tag, devices.matching(each.match)) for each in entries]
    lacking = {
        uuid: {tag for tag, numbers in matched if devices.number_of(disk.path) in numbers} - disk.tags
        for uuid, disk in vg.disks.items()
    }
    return {uuid: tags for uuid, tags in lacking.items() if tags}


def give_tags(writer: Writer, group: Group) -> None:
    if not lacking_tags(group, group.cache.require().vg):
        return
    with group.lock.held():
        vg = group.cache.require().vg
        for uuid, tags in lacking_tags(group, vg).items() if _can_change_disks(vg) else ():
            writer.tag_disk(vg, uuid, tags)
            log.info("gave %s the tag %s", vg.disks[uuid].path, " and ".join(sorted(tags)))
    group.passes.wake()


def unused_bytes(vg: VolumeGroup, uuid: str) -> int:
    """What the device has now beyond the disk's last extent, in whole extents."""
    return vg.unused_bytes(uuid, devices.size_of(vg.disks[uuid].path))


def enlarged(group: Group, vg: VolumeGroup) -> list[str]:
    """The disks that once filled their devices, which have grown since. A disk that an administrator has made
    smaller than its device is not among them: the rest may hold something else, or be about to go."""
    larger = [uuid for uuid in vg.disks if unused_bytes(vg, uuid)]
    return [uuid for uuid in larger if group.record.read_if_sound().full.get(uuid) == vg.disks[uuid].extents]


def follow_sizes(writer: Writer, group: Group) -> None:
    vg = group.cache.require().vg
    # A new size changes no metadata, so the cache does not see it.
    if any(disk.size_bytes != devices.size_of(disk.path) for disk in vg.disks.values()):
        group.cache.read(report=True)
        group.passes.wake()
    if not enlarged(group, vg):
        return
    with group.lock.held():
        vg = group.cache.require().vg
        for uuid in enlarged(group, vg) if _can_change_disks(vg) else ():
            log.info("%s has been enlarged by %d bytes", vg.disks[uuid].path, unused_bytes(vg, uuid))
            writer.enlarge_disk(vg, uuid)
    group.passes.wake()


def _can_change_disks(vg: VolumeGroup) -> bool:
    """LVM changes no disk while another is missing."""
    return vg.writable and not vg.missing_disks
