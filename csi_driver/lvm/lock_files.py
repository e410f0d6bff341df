"""LVM's own lock files, taken as its commands take them."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from csi_driver.errors import Busy
from csi_driver.host import options
from csi_driver.lvm import settings
from csi_driver.lvm.model import VolumeGroup


def exclusive(vg: VolumeGroup) -> AbstractContextManager[int]:
    """Keep every LVM command of this host off the group. It gives the descriptor that has the lock."""
    return exclusive_named(f"V_{vg.name}")


def exclusive_named(name: str) -> AbstractContextManager[int]:
    return _held(name, fcntl.LOCK_EX | fcntl.LOCK_NB)


def shared(name: str) -> AbstractContextManager[int]:
    """It waits for as long as a command has the lock of this name."""
    return _held(name, fcntl.LOCK_SH)


@contextmanager
def _held(name: str, how: int) -> Iterator[int]:
    path = settings.current().locking_directory / name
    deadline = time.monotonic() + options.current().command_timeout
    while time.monotonic() < deadline or not how & fcntl.LOCK_NB:
        with path.open("ab") as file:
            if _is_locked(file.fileno(), how, path):
                yield file.fileno()
                return
        time.sleep(0.01)
    raise Busy(f"another LVM command has the lock {path}")


def _is_locked(descriptor: int, how: int, path: Path) -> bool:
    """Its last holder removes the file, so one that was waited for may no longer count."""
    with suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(descriptor, how)
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False
