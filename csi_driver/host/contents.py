"""Whether a disk holds anything. It is only read."""

import errno
import json
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from csi_driver.errors import HeadroomError
from csi_driver.host import files
from csi_driver.host.devices import Device, printable
from csi_driver.host.programs import run_hot

# So much of each end must be zeros.
END_BYTES = 4 << 20
_ZEROS = bytes(128 << 10)


@dataclass(frozen=True)
class Contents:
    # The kind and the UUID of each.
    signatures: tuple[tuple[str, str], ...] = ()
    starts_with_zeros: bool = False
    ends_with_zeros: bool = False
    # Something writes to it, or has it open exclusively, as swap and a mount in any namespace do.
    busy: bool = False
    error: str = ""
    hangs: bool = False


@contextmanager
def pinned(device: Device) -> Iterator[int]:
    """A descriptor for reading. While it is open, the kernel gives the device's number to no other."""
    with files.opened(device.node, os.O_RDONLY | os.O_DIRECT) as descriptor:
        if os.fstat(descriptor).st_rdev != device.number:
            raise OSError(errno.ENODEV, f"{device.node} is another device")
        yield descriptor


def read(device: Device, earlier: Contents | None = None) -> Contents:
    """It takes as long as the disk does. `earlier` is from a read after which nothing was written; it
    stands while the disk stays busy."""
    try:
        with pinned(device) as descriptor:
            if earlier and earlier.busy and _is_busy(device):
                return earlier
            length = min(END_BYTES, device.size_bytes)
            start, end = (_is_zeros(descriptor, at, length) for at in (0, device.size_bytes - length))
            signatures = _signatures(device)
            # An exclusive open can make someone else's fail, so it is not tried on what has an owner.
            busy = start and end and not signatures and _is_busy(device)
            return Contents(signatures, start, end, busy)
    except OSError as error:
        return Contents(error=error.strerror or str(error))
    except HeadroomError as error:
        return Contents(error=printable(str(error)))


def _is_zeros(descriptor: int, offset: int, length: int) -> bool:
    # Direct I/O needs an aligned buffer, which a mapping is.
    buffer = memoryview(mmap.mmap(-1, len(_ZEROS)))
    for at in range(0, length, len(buffer)):
        chunk = buffer[: length - at]
        if os.preadv(descriptor, [chunk], offset + at) != len(chunk):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        if not _ZEROS.startswith(chunk):
            return False
    return True


def _signatures(device: Device) -> tuple[tuple[str, str], ...]:
    output = run_hot("wipefs", "--no-act", "--json", "--output=TYPE,UUID", str(device.node))
    rows = json.loads(output)["signatures"] if output.strip() else []
    return tuple(dict.fromkeys((row["type"], row["uuid"] or "") for row in rows))


def _is_busy(device: Device) -> bool:
    try:
        os.close(os.open(device.node, os.O_RDONLY | os.O_EXCL | os.O_CLOEXEC))
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        return True
    return False
