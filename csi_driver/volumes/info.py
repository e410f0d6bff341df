"""The info document: what is known of a volume, as JSON.

Each provider of facts is one function, which adds one key. Its return type is that key's schema. The facts
change only when the volume does, so a repeated CreateVolume gives the same document.
"""

import logging
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import msgspec
from msgspec import Meta

from csi_driver.host import files
from csi_driver.node import Volume

log = logging.getLogger(__name__)

VERSION = 1
FILE_NAME = ".headroom.json"


def document(volume: Volume) -> bytes:
    return msgspec.json.encode({key: provider(volume) for key, provider in _PROVIDERS.items()})


def context(volume: Volume) -> dict[str, str]:
    """What CSI calls the volume's context, and Kubernetes its attributes."""
    info = document(volume).decode()
    return {"class": volume.record.class_name, "volumeGroup": volume.vg.name, "info": info}


def schema() -> dict[str, Any]:
    fields = [(key, get_type_hints(each, include_extras=True)["return"]) for key, each in _PROVIDERS.items()]
    return msgspec.json.schema(msgspec.defstruct("Info", fields))


def keep_file(volume: Volume, root: Path) -> None:
    """If the volume asks for it. A filesystem that is full must still mount, so a failure is only logged."""
    if volume.record.info_file:
        try:
            files.replace(root, FILE_NAME, msgspec.json.format(document(volume)) + b"\n")
        except OSError as error:
            log.warning("cannot write %s in %s: %s", FILE_NAME, volume.id, error)


class _Facts(msgspec.Struct, rename="camel"):
    pass


def _version(volume: Volume) -> Annotated[int, Meta(description="Later versions only add keys.")]:
    return VERSION


def _disks(volume: Volume) -> Annotated[list[str], Meta(description="Paths, or a missing disk's UUID.")]:
    return sorted(volume.vg.disks[disk].name for disk in volume.vg.disks_under(volume.lv))


class VolumeFacts(_Facts):
    """The volume as CSI knows it. `source` is the ID that it was copied from."""

    id: str
    name: str
    class_name: str = msgspec.field(name="class")
    size_bytes: int
    source: str | None


def _volume(volume: Volume) -> VolumeFacts:
    record = volume.record
    return VolumeFacts(record.id, record.name, record.class_name, volume.size_bytes, record.source or None)


class LayoutFacts(_Facts):
    """`legs` has the disks of each leg. A thin volume has none, and a `pool`."""

    type: str
    legs: list[list[str]]
    pool: str | None


def _layout(volume: Volume) -> LayoutFacts:
    legs = [sorted(volume.vg.disks[disk].name for disk in leg) for leg in volume.held.shape]
    return LayoutFacts(volume.record.layout.partition(":")[0], legs, volume.lv.pool or None)


class LvmFacts(_Facts):
    """The volume as LVM knows it."""

    volume_group: str
    volume_group_uuid: str
    logical_volume: str
    extent_bytes: int


def _lvm(volume: Volume) -> LvmFacts:
    return LvmFacts(volume.vg.name, volume.vg.uuid, volume.lv.name, volume.vg.extent_bytes)


def _encrypted(volume: Volume) -> bool:
    return volume.record.is_encrypted


def _hints(volume: Volume) -> Annotated[list[str], Meta(description="Those that were understood.")]:
    return [str(hint) for hint in volume.hints]


class ClaimFacts(_Facts):
    """The Kubernetes claim that the volume was made for."""

    namespace: str
    name: str


def _claim(volume: Volume) -> ClaimFacts | None:
    return ClaimFacts(volume.record.namespace, volume.record.claim) if volume.record.claim else None


_PROVIDERS = {
    each.__name__.removeprefix("_"): each
    for each in (_version, _disks, _volume, _layout, _lvm, _encrypted, _hints, _claim)
}
