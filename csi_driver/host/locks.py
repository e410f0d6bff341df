"""Locks between the processes of one host."""

import fcntl
from pathlib import Path
from typing import BinaryIO

DIRECTORY = Path("/run/lock/headroom")


def try_lock(name: str) -> BinaryIO | None:
    """A file that holds the lock until it is closed or the process dies. None if another has it."""
    DIRECTORY.mkdir(mode=0o700, parents=True, exist_ok=True)
    file = (DIRECTORY / name).open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file
