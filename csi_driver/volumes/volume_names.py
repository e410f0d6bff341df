"""The ways in which an operator can name a volume."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from csi_driver.errors import InvalidRequest, NotFound, WrongState
from csi_driver.host import mapper
from csi_driver.lvm import LogicalVolume, device_name
from csi_driver.metadata import Kind, ids
from csi_driver.metadata.volume_tags import Record, read_record
from csi_driver.node import Inventory, Volume
from csi_driver.spelling import suggestion

_MAPPED = re.compile(r"/dev/mapper/((?:[^-/]|--)+)-((?:[^-/]|--)+)")
_PATH = re.compile(r"(?:/dev/)?(?!mapper/)([^/]+)/([^/]+)")


def lvm_names(group: str, name: str) -> set[str]:
    """What LVM and /dev call a logical volume. It need not be active, or exist."""
    mapped = device_name(group, name)
    return {name, f"{group}/{name}", f"/dev/{group}/{name}", mapped, f"/dev/mapper/{mapped}"}


def is_called(lv: LogicalVolume, given: str) -> bool:
    return tidied(given) in lvm_names(lv.group, lv.name)


def split(given: str) -> tuple[str, str]:
    """The group and the logical volume that a name spells out. Both are empty if it names no group."""
    if match := _MAPPED.fullmatch(given):
        return match[1].replace("--", "-"), match[2].replace("--", "-")
    match = _PATH.fullmatch(given)
    return (match[1], match[2]) if match else ("", "")


def tidied(given: str) -> str:
    """Without doubled or trailing slashes, and the spaces that `lvs` prints."""
    return os.path.normpath(given.strip()) if given.strip() else given


def behind_node(given: str, inventories: Iterable[Inventory]) -> list[LogicalVolume]:
    """The volume that any other path leads to, such as /dev/dm-3 or a link in /dev/disk."""
    device = mapper.by_path(Path(given)) if given.startswith("/") else None
    volumes = (lv for inventory in inventories for lv in inventory.vg.volumes.values())
    return [lv for lv in volumes if device and lv.device_uuid == device.uuid]


def _own_names(volume: Volume) -> set[str]:
    record = volume.record
    claim = f"{record.namespace}/{record.claim}" if record.claim else ""
    return {volume.id, volume.lv.name, record.name, claim} - {""}


def _other_names(volume: Volume) -> set[str]:
    record, group = volume.record, volume.vg.name
    former = lvm_names(group, record.adopted) if record.adopted else set()
    return (lvm_names(group, volume.lv.name) | former | {record.claim}) - {""}


def matches(given: str, inventories: list[Inventory]) -> list[Volume]:
    """Our volumes and snapshots that go by this name. One's own name comes before another's short form."""
    volumes = [volume for each in inventories for volume in each.volumes.values() if volume.visible]
    name = tidied(given)
    behind = behind_node(name, inventories)
    return (
        [volume for volume in volumes if given in _own_names(volume)]
        or [volume for volume in volumes if name in _own_names(volume) | _other_names(volume)]
        or [volume for volume in volumes if volume.lv in behind]
    )


def _claim_in(record: Record | None) -> str | None:
    return f"{record.namespace}/{record.claim}" if record and record.claim else None


def claim_of_source(volume: Volume) -> str | None:
    """None unless what it was copied from is still in its group."""
    lv = volume.vg.volumes.get(ids.lv_name_of(volume.record.source))
    try:
        return _claim_in(read_record(lv.name, lv.tags)) if lv else None
    except WrongState:
        return None


def claim_of(volume: Volume) -> str | None:
    """As NAMESPACE/NAME. For a snapshot it is its source's."""
    return claim_of_source(volume) if volume.record.kind is Kind.SNAPSHOT else _claim_in(volume.record)


def titled(id_: str, claim: str | None) -> str:
    if claim is None:
        return id_
    return f"{id_} (of {claim})" if ids.kind_of(id_) is Kind.SNAPSHOT else f"{id_} ({claim})"


def title_of(volume: Volume) -> str:
    return titled(volume.id, claim_of(volume))


def only(given: str, found: list[Volume]) -> Volume:
    if len(found) > 1:
        raise InvalidRequest(f"{given!r} could be any of {', '.join(map(title_of, found))}")
    return found[0]


def not_found(given: str, inventories: list[Inventory], classes: Collection[str]) -> NotFound:
    behind = behind_node(tidied(given), inventories)
    for lv in (lv for each in inventories for lv in each.foreign()):
        if is_called(lv, given) or lv in behind:
            return NotFound(f"{lv.full_name} is not one of Headroom's volumes; see `headroom adopt`")
    volumes = (volume for each in inventories for volume in each.volumes.values() if volume.visible)
    names = [*classes, *(name for volume in volumes for name in _own_names(volume))]
    message = f"{given!r} is no volume on this node, nor any of the classes {', '.join(classes)}"
    return NotFound(message + suggestion(given, names))
