"""Keeping a filesystem off disks whose sectors are larger than it can use."""

from collections.abc import Iterable
from pathlib import Path

from csi_driver.errors import InvalidRequest, OutOfRange
from csi_driver.host import blocks, luks, throttle
from csi_driver.host.filesystems import FILESYSTEMS
from csi_driver.lvm.model import VolumeGroup
from csi_driver.metadata.volume_tags import BLANK
from csi_driver.node.inventory import Volume


def refuse_copy(source: Volume, target: Volume) -> None:
    with throttle.lifted(source.data_device()):
        problem = _misfit(source, _largest(target.vg, target.vg.disks_under(target.lv)))
    if problem:
        raise InvalidRequest(f"a copy in class {target.record.class_name} would not mount: {problem}")


def refuse_growth_onto(volume: Volume, disks: Iterable[str]) -> None:
    if problem := _misfit(volume, _largest(volume.vg, disks)):
        raise OutOfRange(f"it would no longer mount: {problem}")


def _largest(vg: VolumeGroup, disks: Iterable[str]) -> int:
    return max((blocks.sector_bytes(Path(vg.disks[uuid].path)) for uuid in disks), default=512)


def _misfit(volume: Volume, sector_bytes: int) -> str | None:
    record = volume.record
    filesystem = FILESYSTEMS.get(record.content)
    if sector_bytes == 512 or record.content == BLANK:
        return None
    if record.is_encrypted:  # What is inside was made on the header's sectors.
        what, most = "encryption", luks.read_header(volume.open_device().path).sector_bytes
    elif filesystem:
        what, most = filesystem.name, filesystem.sector_bytes(volume.open_device().path)
    else:
        return None
    if most >= sector_bytes:
        return None
    return (
        f"the {what} of {volume.id} needs sectors of at most {most} bytes, "
        f"and the new disks have sectors of {sector_bytes}"
    )
