"""Keeping a filesystem off disks whose sectors are larger than it can use."""

from collections.abc import Iterable
from pathlib import Path

from csi_driver.engine import Writer
from csi_driver.errors import InvalidRequest, OutOfRange
from csi_driver.host import blocks, luks, throttle
from csi_driver.host.filesystems import FILESYSTEMS
from csi_driver.lvm import VolumeGroup
from csi_driver.metadata import BLANK
from csi_driver.node import Volume


def refuse_copy(writer: Writer, source: Volume, target: Volume) -> None:
    with throttle.lifted(source.data_device()):
        problem = _misfit(writer, source, _largest(target.vg, target.vg.disks_under(target.lv)))
    if problem:
        raise InvalidRequest(f"a copy in class {target.record.class_name} would not mount: {problem}")


def refuse_growth_onto(writer: Writer, volume: Volume, disks: Iterable[str]) -> None:
    if problem := _misfit(writer, volume, _largest(volume.vg, disks)):
        raise OutOfRange(f"it would no longer mount: {problem}")


def _largest(vg: VolumeGroup, disks: Iterable[str]) -> int:
    return max((blocks.sector_bytes(Path(vg.disks[uuid].path)) for uuid in disks), default=512)


def _misfit(writer: Writer, volume: Volume, sector_bytes: int) -> str | None:
    record = volume.record
    filesystem = FILESYSTEMS.get(record.content)
    if sector_bytes == 512 or record.content == BLANK:
        return None
    if record.is_encrypted:  # What is inside was made on the header's sectors.
        what, most = "encryption", luks.read_header(writer.open_device(volume).path).sector_bytes
    elif filesystem:
        what, most = filesystem.name, filesystem.sector_bytes(writer.open_device(volume).path)
    else:
        return None
    if most >= sector_bytes:
        return None
    return (
        f"the {what} of {volume.id} needs sectors of at most {most} bytes, "
        f"and the new disks have sectors of {sector_bytes}"
    )
