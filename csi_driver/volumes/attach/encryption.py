"""What an encrypted volume needs that a plain one does not. The first stage writes the header.

Like a filesystem, a header is written only if the tags and the contents both say that the volume is unused.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from csi_driver.capacity.headers import HEADER_BYTES
from csi_driver.classes import backend_under
from csi_driver.config import StorageClass
from csi_driver.errors import InvalidRequest, ProgramFailed, Unavailable, WrongState
from csi_driver.host import blocks, filesystems, fitrim, luks, mapper, mount_table, mounts, throttle
from csi_driver.host.programs import run
from csi_driver.metadata import BLANK
from csi_driver.node import Volume
from csi_driver.volumes.attach import layers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Passphrases:
    """Each is empty if it was not given."""

    current: bytes = field(default=b"", repr=False)
    previous: bytes = field(default=b"", repr=False)


def require(volume: Volume, given: Passphrases) -> None:
    if volume.record.is_encrypted and not given.current:
        raise InvalidRequest(f"{volume.id} is encrypted, and the stage secret has no `passphrase`")
    if given.current and not volume.record.is_encrypted:
        log.warning("%s is not encrypted, though its stage secret has a passphrase", volume.id)


def unlock(volume: Volume, device: Path, given: Passphrases, settings: StorageClass | None) -> bool:
    """Open the layer if the volume has one, or if it is open, check the passphrase all the same. True if the
    key is new, so that nothing can be behind it."""
    if not volume.record.is_encrypted:
        return False
    # They show which blocks are used. A pool sees that anyway, and needs them to get blocks back.
    discards = backend_under(volume.lv).needs_discards or bool(settings and settings.trim_every)
    name = layers.CRYPT.device_name(volume.id)
    is_open = mapper.is_live(name)
    if not is_open and mapper.number_of(name):
        luks.close(name)
    is_new = not is_open and volume.record.content == BLANK and _is_unused(volume, device)
    if is_new:
        luks.make(device, given.current)
    slots = _header(volume, device).slots

    def opens(slot: int) -> bool:
        return luks.opens(device, slot, given.current, None if is_open else name, discards)

    usable = luks.affordable(slots)
    current = next(filter(opens, usable), None)
    # Both have a slot if a change was cut off.
    others = [each for each in usable if each != current and given.previous not in (b"", given.current)]
    previous = [each for each in others if luks.opens(device, each, given.previous)]
    kept = len(slots) - len(previous) - (current is not None)
    if current is None:
        if not previous:
            raise InvalidRequest(_refusal(volume, given, skipped=len(slots) - len(usable)))
        current = min(set(range(len(slots) + 1)) - slots.keys())
        luks.add_slot(device, previous[0], given.previous, current, given.current)
        if not opens(current):
            raise Unavailable(f"the new passphrase of {volume.id} was not stored. The previous one is kept")
    for slot in previous:
        luks.remove_slot(device, slot)
    if previous:
        log.info("changed the passphrase of %s, which has %d other key slots", volume.id, kept)
    return is_new


def _is_unused(volume: Volume, device: Path) -> bool:
    """cryptsetup fills the header's place with noise, writes a header, and only then adds a key slot."""
    if blocks.has_blank_ends(device, range(volume.lv.size_bytes)):
        return True
    found = filesystems.found_on(device)
    if luks.SIGNATURE in found and _header(volume, device).slots:
        return False
    if (found and luks.SIGNATURE not in found) or luks.has_data(device, volume.size_bytes):
        what = " and ".join(found) or "data behind a header that is damaged"
        raise WrongState(f"{volume.id} has been used, so it will not be encrypted, and holds {what}")
    return True


def _header(volume: Volume, device: Path) -> luks.Header:
    try:
        header = luks.read_header(device)
    except ProgramFailed as error:
        raise WrongState(
            f"the LUKS header of {volume.id} cannot be read, and will not be written anew ({error}). "
            "Restore it with `cryptsetup luksHeaderRestore`, or restore a snapshot"
        ) from error
    if header.data_offset != HEADER_BYTES:
        raise WrongState(f"{volume.id} has a LUKS header that the driver did not write")
    return header


def _refusal(volume: Volume, given: Passphrases, skipped: int) -> str:
    neither = "neither `passphrase` nor `previousPassphrase` opens"
    what = neither if given.previous else "`passphrase` does not open"
    untried = f". {skipped} of its key slots need more memory than the driver may use, and were not tried"
    return f"wrong passphrase: {what} {volume.id}{untried * bool(skipped)}"


def flush(source: Volume) -> None:
    """LVM's snapshot writes out the filesystem on its origin, but not one that lies above encryption."""
    if source.record.is_encrypted and (device := source.data_device()):
        # One that has stopped cannot be written out, and is copied as it is.
        with throttle.lifted(device), mounts.kept_mounted(device), suppress(ProgramFailed):
            mount = next(iter(mount_table.filesystems_on(device.number)), None)
            run("sync", *(("--file-system", str(mount.point)) if mount else (str(device.path),)))


def refuse_copy(source: Volume, class_name: str, settings: StorageClass) -> None:
    """A copy is made without the passphrase, so it can neither encrypt nor decrypt."""
    if source.record.is_encrypted != settings.encrypted:
        one, other = ("", "not ") if source.record.is_encrypted else ("not ", "")
        raise InvalidRequest(
            f"{source.id} is {one}encrypted, and class {class_name} is {other}encrypted. "
            "Copy it within a class like its own, or copy the files between two mounted volumes"
        )


def by_hand(program: str, volume: Volume) -> str:
    """The commands with which an operator runs a program on the volume's data."""
    device = f"/dev/{volume.lv.full_name}"
    if not volume.record.is_encrypted:
        return f"`{program} {device}`"
    return f"`cryptsetup open {device} repair`, `{program} /dev/mapper/repair` and `cryptsetup close repair`"


def why_no_discards(volume: Volume) -> str | None:
    if volume.record.is_encrypted and fitrim.takes_discards(mapper.by_name(volume.lv.device_name)):
        return "its encryption was opened without discards. It is trimmed once it has been staged anew"
    return None


def close_left_open(volume: Volume) -> None:
    """A layer that was left open would keep its array from starting anew."""
    if volume.record.is_encrypted:
        with suppress(WrongState):
            layers.close_unused(volume.id)
