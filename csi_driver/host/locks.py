"""Locks and signals between the processes of one host."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from csi_driver.host import files

DIRECTORY = Path("/run/lock/headroom")


def _path(name: str) -> Path:
    DIRECTORY.mkdir(mode=0o700, parents=True, exist_ok=True)
    return DIRECTORY / name


def try_lock(name: str) -> BinaryIO | None:
    """A file that holds the lock until it is closed or the process dies. None if another has it."""
    file = _path(name).open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def lock_within(name: str, seconds: float) -> BinaryIO | None:
    """`try_lock`, again and again for so long."""
    deadline = time.monotonic() + seconds
    while (file := try_lock(name)) is None and time.monotonic() < deadline:
        time.sleep(0.05)
    return file


@contextlib.contextmanager
def shared(name: str) -> Iterator[None]:
    with _path(name).open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield


def is_held(name: str) -> bool:
    """It takes the lock for a moment to find out."""
    if file := try_lock(name):
        file.close()
    return file is None


def ring(name: str) -> None:
    """Nothing happens if no process listens."""
    with contextlib.suppress(OSError), files.opened(DIRECTORY / name, os.O_WRONLY | os.O_NONBLOCK) as bell:
        os.write(bell, b"!")


def rings(name: str) -> Iterator[bytes]:
    """Wait for each `ring`."""
    with contextlib.suppress(FileExistsError):
        os.mkfifo(_path(name), 0o600)
    with _path(name).open("r+b", buffering=0) as bell:
        yield from iter(lambda: bell.read(4096), b"")
