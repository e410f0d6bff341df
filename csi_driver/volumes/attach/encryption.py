"""Opening an encrypted volume with its passphrase, and changing that. The first stage writes the header.

Like a filesystem, a header is written only if the tags and the contents both say that the volume is unused.
"""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from csi_driver.capacity.headers import HEADER_BYTES
from csi_driver.errors import InvalidRequest, ProgramFailed, Unavailable, WrongState
from csi_driver.host import blocks, filesystems, luks, mapper
from csi_driver.metadata.volume_tags import BLANK
from csi_driver.node.inventory import Volume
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


def unlock(volume: Volume, device: Path, given: Passphrases, discards: bool) -> bool:
    """Open the layer, or if it is open, check the passphrase all the same. True if the key is new, so that
    nothing can be behind it."""
    name = layers.CRYPT.device_name(volume.id)
    is_open = mapper.is_live(name)
    if not is_open and mapper.by_name(name):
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
    what = (
        "neither `passphrase` nor `previousPassphrase` opens"
        if given.previous
        else "`passphrase` does not open"
    )
    untried = f". {skipped} of its key slots need more memory than the driver may use, and were not tried"
    return f"wrong passphrase: {what} {volume.id}{untried * bool(skipped)}"
