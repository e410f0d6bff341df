"""What the node remembers off its disks, in small files that outlive a reboot."""

import logging
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from csi_driver.host import files

log = logging.getLogger(__name__)

DEFAULT_DIRECTORY = "/var/lib/headroom"

_T = TypeVar("_T")
_writing = threading.Lock()
# The directories that could not be written to, which has been logged.
_failing: set[Path] = set()


def directory() -> Path:
    return Path(os.environ.get("HEADROOM_STATE_DIR") or DEFAULT_DIRECTORY).absolute()


def recall(name: str, kind: type[_T]) -> _T | None:
    try:
        return msgspec.json.decode((directory() / name).read_bytes(), type=kind)
    except (OSError, msgspec.DecodeError):
        return None


def remember(name: str, value: object) -> None:
    """A failure is only logged, since a full system disk must not keep volumes from being served."""
    path = directory() / name
    try:
        with _writing:
            files.replace_durably(path, msgspec.json.encode(value))
        _failing.discard(path.parent)
    except OSError as error:
        if path.parent not in _failing:
            log.warning("cannot write %s: %s", path, error.strerror)
        _failing.add(path.parent)


def forget(name: str) -> None:
    with suppress(OSError):
        (directory() / name).unlink()
