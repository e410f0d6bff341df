"""Making and growing a volume's filesystem.

A volume is formatted only if its tags and its contents both say that it is unused. Tags alone are not enough,
since `vgcfgrestore` can bring back those of an earlier day.
"""

import os
from pathlib import Path

from csi_driver.engine import Writer
from csi_driver.errors import ProgramFailed, WrongState
from csi_driver.health import filesystem_health
from csi_driver.host import blocks, files, filesystems, mkfs_options, mount_table
from csi_driver.host.filesystems import FILESYSTEMS, Filesystem
from csi_driver.metadata import BLANK, FORMATTING
from csi_driver.node import Volume
from csi_driver.volumes.attach import encryption, layers


def ensure(writer: Writer, volume: Volume, device: Path, filesystem: Filesystem, is_new: bool) -> Volume:
    """Return once the volume holds this kind of filesystem, and its tags say so. A device that `is_new` has
    just been given its key, and reads as noise."""
    content = volume.record.content
    wants_mode = bool(volume.record.root_mode)
    if content in (BLANK, FORMATTING):
        is_blank = is_new or blocks.has_blank_ends(device, range(volume.size_bytes))
        found = None if is_blank else _on_unused(device, content)
        if found is None:
            options = mkfs_options.parse(volume.record.mkfs_options, filesystem.name)
            volume = writer.update(volume, content=FORMATTING, needs_mode=wants_mode)
            filesystem.make(device, volume.size_bytes, options)
            return writer.update(
                volume, content=filesystem.name, filled_bytes=volume.size_bytes, needs_new_uuid=False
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
    return writer.update(volume, content=filesystem.name, needs_new_uuid=False)


def _on_unused(device: Path, content: str) -> str | None:
    """What a volume holds that should hold nothing."""
    found = filesystems.found_on(device)
    first = FILESYSTEMS.get(found[0]) if found else None
    if first and content == FORMATTING and first.is_half_made(device):
        return None
    return " and ".join(found) or None


def repair_advice(volume: Volume, filesystem: Filesystem) -> str:
    return f"Copy the device if you can. Then run {encryption.by_hand(filesystem.repair_program, volume)}."


def mount_advice(volume: Volume, device: Path, filesystem: Filesystem) -> str:
    """For a filesystem that the kernel has refused."""
    if not volume.record.mkfs_options:
        return repair_advice(volume, filesystem)
    advice = f"This kernel may lack a feature of its mkfsOptions, {volume.record.mkfs_options!r}."
    if filesystem.was_never_mounted(device):
        return f"{advice} It has never been mounted, so make a new volume without that option."
    return f"{advice} If it has been mounted here before, it is damaged. {repair_advice(volume, filesystem)}"


def require_growable(writer: Writer, volume: Volume, filesystem: Filesystem, size_bytes: int) -> None:
    if why := filesystem.why_it_cannot_grow(layers.top(volume, writer.open_device(volume)).path, size_bytes):
        raise WrongState(f"the filesystem of {volume.id} cannot grow: {why}")


def set_root_mode(writer: Writer, volume: Volume, mount_point: Path) -> Volume:
    """Only once, before any user has had the filesystem. After that the mode is theirs to change."""
    if not volume.record.needs_mode:
        return volume
    with files.opened(mount_point, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
        os.fchmod(descriptor, int(volume.record.root_mode, 8))
        os.fsync(descriptor)
    return writer.update(volume, needs_mode=False)


def fill(writer: Writer, volume: Volume, filesystem: Filesystem, mount_point: Path) -> None:
    """Grow the mounted filesystem to the volume's size, if that has not been done."""
    if volume.record.filled_bytes < volume.size_bytes:
        require_growable(writer, volume, filesystem, volume.size_bytes)
        try:
            filesystem.grow(layers.top(volume, writer.open_device(volume)).path, mount_point)
        except (ProgramFailed, WrongState) as error:
            mount = mount_table.at(mount_point)
            if mount and (cause := filesystem_health.of_mount(mount).condition(volume)):
                raise WrongState(f"the filesystem of {volume.id} cannot grow: {cause}") from error
            raise
        writer.update(volume, filled_bytes=volume.size_bytes)
