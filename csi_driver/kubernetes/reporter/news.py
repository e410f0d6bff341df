"""On a node: what the owner of a claim should know about the disks under its volume."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from csi_driver.disks.replace import progress
from csi_driver.health import device_health
from csi_driver.lvm import redundancy
from csi_driver.lvm.model import LogicalVolume, VolumeGroup
from csi_driver.metadata import scrub_tags
from csi_driver.metadata.ids import Kind
from csi_driver.node.group import Group
from csi_driver.node.inventory import Inventory, Volume


@dataclass(frozen=True)
class News:
    """Two are equal if the second would tell nothing new. One lost leg is described in several ways as it
    drops out, is found missing and is given up, so the message does not count."""

    reason: str
    message: str = field(compare=False)
    is_warning: bool = False
    lost_legs: int = 0


WHOLE = News("VolumeWhole", "it is whole, and is neither being rebuilt nor moved")
_REBUILDING = News("Rebuilding", "its lost leg is being rebuilt. It stays in use, and may be slower")
_MOVING = News("Moving", "it is being moved to another disk. It stays in use, and may be slower")


def claimable(inventory: Inventory) -> list[Volume]:
    return [each for each in inventory.volumes.values() if each.record.kind is Kind.VOLUME and each.visible]


def of_gone_group(inventory: Inventory) -> dict[str, list[News]]:
    news = News("DataUnavailable", f"every disk of volume group {inventory.vg.name} is missing", True)
    return {volume.id: [news] for volume in claimable(inventory)}


def of_group(group: Group, inventory: Inventory) -> dict[str, list[News]]:
    """What holds now, by volume ID, with causes before their effects. A whole volume has an empty list."""
    vg, status = inventory.vg, progress.status_of(group, inventory)
    work = status.volumes if status else {}
    holders = {volume.id: vg.holder_of(volume.lv) for volume in claimable(inventory)}
    # All volumes of a thin pool fare alike.
    distinct = {lv.name: lv for lv in holders.values()}
    found = {name: list(_of_holder(vg, lv, work.get(name))) for name, lv in distinct.items()}
    return {id_: found[lv.name] for id_, lv in holders.items()}


def _of_holder(vg: VolumeGroup, lv: LogicalVolume, work: str | None) -> Iterator[News]:
    state = redundancy.examine(vg, lv)
    lost = max(len(part.missing | part.dropped) for part in state.parts)
    counted = any(part.array and part.array.mismatches for part in state.parts)
    if lost or state.needs_refresh or counted or scrub_tags.read(lv.tags).mismatches:
        conditions = [each for each in device_health.of_disks(vg, lv) if each.abnormal]
        if error := next((each for each in conditions if each.level == "error"), None):
            yield News("DataUnavailable", error.message, True)
            return
        if leg := next((each for each in conditions if each.reason in ("DiskMissing", "LegDropped")), None):
            yield News("LegLost", leg.message, True, max(lost, 1))
        if differ := next((each for each in conditions if each.reason == "LegsDiffer"), None):
            yield News("LegsDiffer", differ.message, True)
    if work == "rebuild" or state.rebuilding:
        yield _REBUILDING
    elif work == "move":
        yield _MOVING
