"""LUKS2, through cryptsetup. Passphrases reach it through pipes, and never by a name or an argument.

The host's LVM reads a device that cryptsetup has made. It would see a tenant's groups there, and hang while
the volume underneath is suspended. It goes by the UUID, which cannot be chosen or changed. So cryptsetup
opens only a draft, whose table goes into a device with a UUID like a logical volume's. LVM leaves that alone.
"""

import json
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from csi_driver.capacity.headers import HEADER_BYTES
from csi_driver.errors import Busy, ProgramFailed, Unavailable
from csi_driver.host import blocks, kernel, mapper, programs
from csi_driver.waiting import wait_for

SIGNATURE = "crypto_LUKS"
# It fits a pipe, which is filled before the program starts.
MAX_PASSPHRASE_BYTES = 4096
# By default cryptsetup takes up to 1 GiB to derive a key.
KEY_MEMORY_BYTES = 64 << 20
# For the driver itself, beside a key that was added by hand.
_OTHER_MEMORY_BYTES = 192 << 20

_DERIVATION = (
    "--pbkdf=argon2id",
    f"--pbkdf-memory={KEY_MEMORY_BYTES >> 10}",
    "--pbkdf-parallel=1",
    "--pbkdf-force-iterations=4",
)
# With the key in the kernel's keyring, a new table would need the passphrase, which NodeExpandVolume lacks.
_NO_KEYRING = "--disable-keyring"
_DRAFT = ".draft"
_WRONG_PASSPHRASE = 2
_UDEV_REMARK = "Udev is running and DM_DISABLE_UDEV"
_deriving = threading.Lock()


class Header(NamedTuple):
    # By key slot, the memory that a try at it takes.
    slots: Mapping[int, int]
    data_offset: int
    sector_bytes: int


def _first_data(size_bytes: int) -> range:
    """Every filesystem and partition table writes here."""
    return range(HEADER_BYTES, HEADER_BYTES + min(size_bytes, 64 << 10))


def has_data(device: Path, size_bytes: int) -> bool:
    """Whether anything was ever written behind the header's place, since `clear_data`. True if unreadable."""
    return not blocks.has_blank_ends(device, _first_data(size_bytes))


def clear_data(device: Path, size_bytes: int) -> None:
    span = _first_data(size_bytes)
    where = (f"--offset={span.start}", f"--length={len(span)}", str(device))
    programs.run_hot("blkdiscard", "--zeroout", *where)


def read_header(device: Path) -> Header:
    header = json.loads(_run("luksDump", "--dump-json-metadata", str(device)))
    slots = {int(n): each.get("kdf", {}).get("memory", 0) << 10 for n, each in header["keyslots"].items()}
    segment = header["segments"]["0"]
    return Header(slots, int(segment["offset"]), segment.get("sector_size", 512))


def affordable(slots: Mapping[int, int]) -> list[int]:
    """Those that can be tried within the limit on this process's memory, the cheapest first."""
    limit = kernel.memory_limit()
    most = max(KEY_MEMORY_BYTES, limit - _OTHER_MEMORY_BYTES) if limit else float("inf")
    return sorted((slot for slot in slots if slots[slot] <= most), key=slots.__getitem__)


def make(device: Path, passphrase: bytes) -> None:
    """Write a header with a new key, over whatever is there."""
    cipher = ("--type=luks2", "--cipher=aes-xts-plain64", "--key-size=512")
    # A larger sector than the disk's could be torn by a power cut.
    shape = (f"--offset={HEADER_BYTES // 512}", f"--sector-size={blocks.sector_bytes(device)}")
    _derive("luksFormat", *cipher, *shape, *_DERIVATION, str(device), key=passphrase)


def opens(
    device: Path, slot: int, passphrase: bytes, name: str | None = None, discards: bool = False
) -> bool:
    """Whether this is the slot's passphrase. If so, and given a name, the device of that name is made."""
    how = (_NO_KEYRING, *["--allow-discards"] * discards, str(device), name + _DRAFT) if name else None
    try:
        _derive("open", f"--key-slot={slot}", *(how or ("--test-passphrase", str(device))), key=passphrase)
    except ProgramFailed as error:
        if error.status == _WRONG_PASSPHRASE:
            return False
        raise
    if name:
        # With a further dash, blkid would take it for a private part of a volume, and find nothing on it.
        mapper.create_like(name + _DRAFT, name, f"LVM-{name.replace('-', '.')}")
        close_draft(name)
    return True


def add_slot(device: Path, known_slot: int, known: bytes, new_slot: int, new: bytes) -> None:
    slots = (f"--key-slot={known_slot}", f"--new-key-slot={new_slot}")
    _derive("luksAddKey", *_DERIVATION, *slots, str(device), key=known, new_key=new)


def remove_slot(device: Path, slot: int) -> None:
    _run("luksKillSlot", str(device), str(slot))


def sized(name: str, size_bytes: int) -> mapper.Mapping:
    """The open device of this name, at this size. The rest of its volume only rounds the header up."""
    device = mapper.by_name(name)
    if device and device.size_bytes != size_bytes and (table := mapper.table(name)):
        ((_, kind, parameters),) = table
        mapper.swap_table(name, [(size_bytes // 512, kind, parameters)])
        device = mapper.by_name(name)
    if device is None or device.size_bytes != size_bytes:
        raise Unavailable(f"{name} is not open at a size of {size_bytes} bytes")
    return mapper.with_node(device)


def close(name: str) -> None:
    """Unlike `cryptsetup close`, this reads no disk. udev would leave a node that cryptsetup has made."""
    mapper.remove(name)
    Path("/dev/mapper", name).unlink(missing_ok=True)


def close_draft(name: str) -> None:
    """An `opens` that was cut off may have left it, with the key."""
    if mapper.number_of(name + _DRAFT):
        close(name + _DRAFT)


def _derive(*arguments: str, key: bytes, new_key: bytes | None = None) -> None:
    """One at a time, so that any number of volumes are opened in the memory of one."""
    if not wait_for(lambda seconds: _deriving.acquire(timeout=seconds)):
        raise Busy("other encrypted volumes are being opened")
    with ExitStack() as stack:
        stack.callback(_deriving.release)
        pipes = [stack.enter_context(_pipe_with(each)) for each in (key, new_key) if each is not None]
        first, *second = (f"/proc/self/fd/{each}" for each in pipes)
        _run(*arguments, *second, f"--key-file={first}", descriptors=tuple(pipes))


@contextmanager
def _pipe_with(data: bytes) -> Iterator[int]:
    reader, writer = os.pipe()
    try:
        with os.fdopen(writer, "wb") as file:
            file.write(data)
        yield reader
    finally:
        os.close(reader)


def _run(action: str, *arguments: str, descriptors: tuple[int, ...] = ()) -> str:
    try:
        spawner = partial(programs.without_fork, descriptors=descriptors)
        return programs.run("cryptsetup", action, "--batch-mode", *arguments, spawner=spawner)
    except ProgramFailed as error:
        said = (line for line in error.stderr.splitlines() if not line.startswith(_UDEV_REMARK))
        raise ProgramFailed(f"cryptsetup {action}", error.status, "\n".join(said)) from None
