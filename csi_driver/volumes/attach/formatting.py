"""Making and growing a volume's filesystem.

A volume is formatted only if its tags and its contents both say that it is unused. Tags alone are not enough,
since `vgcfgrestore` can bring back those of an earlier day.
"""

from pathlib import Path

from csi_driver.errors import ProgramFailed, WrongState
from csi_driver.host import blocks, filesystems, mount_table
from csi_driver.host.filesystems import FILESYSTEMS, Filesystem
from csi_driver.volumes.health import filesystem_health
from csi_driver.volumes.state import writing
from csi_driver.volumes.state.group import Group
from csi_driver.volumes.state.inventory import Volume
from csi_driver.volumes.state.records import BLANK, FORMATTING


def ensure(group: Group, volume: Volume, device: Path, filesystem: Filesystem) -> Volume:
    """Return once the volume holds this kind of filesystem, and its tags say so."""
    content = volume.record.content
    if content in (BLANK, FORMATTING):
        found = _on_unused(device, content)
        if found is None:
            volume = writing.update(group, volume, content=FORMATTING)
            filesystem.make(device, volume.size_bytes)
            return writing.update(
                group, volume, content=filesystem.name, filled_bytes=volume.size_bytes, needs_new_uuid=False
            )
    else:
        found = filesystems.probe(device, only=content if content in FILESYSTEMS else None)
    if found != filesystem.name:
        raise WrongState(
            f"{volume.id} has been used, so it will not be formatted, "
            f"and holds {found or 'no filesystem that can be found'} where {filesystem.name} was asked for"
            + (f". {repair_advice(volume, filesystem)}" if content == filesystem.name else "")
        )
    if volume.record.needs_new_uuid:
        filesystem.set_apart(device)
    return writing.update(group, volume, content=filesystem.name, needs_new_uuid=False)


def _on_unused(device: Path, content: str) -> str | None:
    """What a volume holds that should hold nothing. Signatures alone would overlook a filesystem whose
    superblock is damaged or cannot be read."""
    head = blocks.head(device)
    for each in FILESYSTEMS.values():
        if each.has_magic(head):
            return None if content == FORMATTING and each.is_half_made(device) else each.name
    return " and ".join(dict.fromkeys(filesystems.signatures(device))) or None


def repair_advice(volume: Volume, filesystem: Filesystem) -> str:
    return f"Copy the device if you can, then run `{filesystem.repair_program} /dev/{volume.lv.full_name}`."


def fill(group: Group, volume: Volume, filesystem: Filesystem, mount_point: Path) -> None:
    """Grow the mounted filesystem to the volume's size, if that has not been done."""
    if volume.record.filled_bytes < volume.size_bytes:
        try:
            filesystem.grow(volume.open_device().path, mount_point)
        except ProgramFailed as error:
            mount = mount_table.at(mount_point)
            if mount and (cause := filesystem_health.of_mount(mount).condition(volume)):
                raise WrongState(f"the filesystem of {volume.id} cannot grow: {cause}") from error
            raise
        writing.update(group, volume, filled_bytes=volume.size_bytes)
