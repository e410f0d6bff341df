"""Finding the group that is to be imported. Nothing here changes anything."""

from collections.abc import Collection, Iterable, Sequence

from csi_driver.disks.replace import disk_names
from csi_driver.errors import InvalidRequest, Unavailable
from csi_driver.host import devices
from csi_driver.host.devices import Device
from csi_driver.lvm import Disk, VolumeGroup, hidden
from csi_driver.lvm.cache import ondisk
from csi_driver.lvm.group_text import GroupText
from csi_driver.lvm.report import read_group
from csi_driver.metadata import group_tags


def devices_named(paths: Sequence[str]) -> dict[str, Device]:
    """By the UUID in the label of each, without its dashes."""
    scan, found = devices.Scan(), dict[str, Device]()
    for path in map(disk_names.tidied, paths):
        number = devices.number_of(path)
        device = scan.device(number, path) if number else None
        if device is None:
            raise InvalidRequest(f"{path!r} is not a block device")
        if device.volume:
            raise InvalidRequest(f"{path} is, or rests on, the logical volume {device.volume}")
        if device.claimed_by_multipath or any(each.kind in ("multipath", "md") for each in device.holders):
            raise InvalidRequest(f"{path} is a part of a multipath device or an array. Name that device")
        if not (label := ondisk.label_on(device.node)):
            raise InvalidRequest(f"{path} has no LVM label, and so holds no volume group")
        if found.setdefault(label, device).number != device.number:
            raise InvalidRequest(f"{found[label].path} and {path} are the same disk, or copies of one")
    return found


def group_on(found: Collection[Device]) -> VolumeGroup:
    """As these disks alone show it, whatever other group has its name, and whichever host's it is."""
    scope = tuple(str(device.node) for device in found)
    listed = hidden.members(scope)
    groups: dict[str, set[int | None]] = {}
    for row in listed:
        groups.setdefault(row["vg_uuid"], set()).add(devices.number_of(row["pv_name"]))
    if loose := [each.path for each in found if not any(each.number in disks for disks in groups.values())]:
        raise InvalidRequest(f"{loose[0]} is in no volume group, or not in one that these disks describe")
    # Two groups have the same disks if an earlier import has renamed only some of them.
    if any(len(disks) < len(found) for disks in groups.values()):
        raise InvalidRequest(f"these are the disks of {len(groups)} volume groups. Import one at a time")
    newest = max(listed, key=lambda row: int(row["vg_seqno"]))
    if (vg := read_group(newest["vg_name"], scope, foreign=True)) is None:
        raise Unavailable("LVM finds no volume group on these disks. See what `pvs` says")
    return vg


def owners_on(disks: Iterable[Disk]) -> dict[str, str]:
    """By its UUID, the owner of each group that these disks tell of."""
    texts = sorted(GroupText.all_on(disks), key=lambda text: text.sequence)
    return {text.uuid: group_tags.parse(text.tags).owner for text in texts}


def disks_of(uuids: Collection[str]) -> list[Disk]:
    """Those that are here, wherever they are now. Only their labels are read."""
    return [
        Disk(uuid, str(device.node), frozenset(), True, False, (), sector_bytes=device.sector_bytes)
        for uuid, device in disk_names.find_former(uuids).items()
    ]
