"""The disks that can be read, but refuse writes. Each has a file, which all of the host's processes see."""

import contextlib
import os
import tempfile
from pathlib import Path

import msgspec

from csi_driver.host import locks
from csi_driver.host.devices import Identity

DIRECTORY = locks.DIRECTORY / "unwritable"


class Mark(msgspec.Struct, frozen=True, kw_only=True):
    # Of the disk's label.
    uuid: str
    group: str
    path: str
    identity: Identity
    # In seconds since 1970.
    since: float
    # From the driver's LVM, to which it is then missing. A group's last disks are not.
    hidden: bool

    @property
    def device(self) -> str:
        return self.identity.name


def marks(group: str | None = None) -> list[Mark]:
    """Those whose devices are still here. One that has been plugged in again starts afresh."""
    found = []
    with contextlib.suppress(FileNotFoundError):
        for name in os.listdir(DIRECTORY):  # noqa: PTH208  (Every command comes here.)
            with contextlib.suppress(FileNotFoundError):
                found.append(msgspec.json.decode((DIRECTORY / name).read_bytes(), type=Mark))
    return [mark for mark in found if group in (None, mark.group) and mark.identity.is_here]


def add(mark: Mark) -> None:
    locks.DIRECTORY.mkdir(mode=0o700, parents=True, exist_ok=True)
    DIRECTORY.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=locks.DIRECTORY, delete=False) as draft:
        draft.write(msgspec.json.encode(mark))
    Path(draft.name).replace(DIRECTORY / mark.uuid)


def remove(mark: Mark) -> None:
    (DIRECTORY / mark.uuid).unlink(missing_ok=True)
