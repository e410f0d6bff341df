"""Resuming what a command has left suspended, because it failed or was killed.

LVM loads new tables, suspends, commits, and resumes. Only its metadata tells whether the old tables or the
new ones are right, so the volume is resumed by a refresh.
"""

import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

from csi_driver.errors import HeadroomError, ProgramFailed
from csi_driver.host import mapper, stacks, throttle
from csi_driver.host.programs import Overran
from csi_driver.lvm.model import Scope, device_name
from csi_driver.lvm.runner import change
from csi_driver.waiting import in_thread

log = logging.getLogger(__name__)

# The command's caller waits so long. After that the tries go on without it.
WAIT_SECONDS = 10.0
MAX_PAUSE_SECONDS = 30.0

_lock = threading.Lock()
# The devices for which a thread is trying.
_resuming: set[str] = set()


@contextmanager
def after_a_failure(scope: Scope, group: str, volume: str) -> Iterator[None]:
    """For a command on this volume or pool. It costs nothing unless the command fails."""
    try:
        yield
    except (HeadroomError, OSError) as error:
        ended = error.ended if isinstance(error, Overran) else None
        if ended or _suspended(device_name(group, volume)):
            wait([in_thread(lambda: _resume(scope, group, volume, ended))], WAIT_SECONDS)
        raise


def _resume(scope: Scope, group: str, volume: str, ended: Future[Any] | None) -> None:
    device, pause = device_name(group, volume), 1.0
    if ended:  # Though killed, it goes on writing the filesystem out, and may then suspend.
        wait([ended])
    with _lock:
        if device in _resuming:
            return
        _resuming.add(device)
    while _is_left_suspended(device):
        log.warning("resuming %s/%s, which was left suspended", group, volume)
        try:
            _try(scope, f"{group}/{volume}", device)
        except (HeadroomError, OSError) as error:
            log.error("cannot resume %s/%s, and will try again: %s", group, volume, error)
        if _suspended(device):
            time.sleep(pause)
            pause = min(2 * pause, MAX_PAUSE_SECONDS)


def _is_left_suspended(device: str) -> bool:
    """Once it is not, the next failure gets a thread of its own."""
    with _lock:
        if not _suspended(device):
            _resuming.discard(device)
        return device in _resuming


def _try(scope: Scope, full_name: str, device: str) -> None:
    try:
        with throttle.lifted(*stacks.upwards(device)):
            change(scope, "lvchange", "--refresh", "--activationmode=degraded", "--poll=n", full_name)
    except ProgramFailed:
        # As when a disk is missing. If no new table waits, there is only one way to go on.
        if any(stacks.has_new_table(each) for each in _family(device)):
            raise
        for name in _suspended(device):
            mapper.resume(name)


def _suspended(device: str) -> list[str]:
    return [
        each.name for each in _family(device) if mapper.is_live(each.name) and mapper.is_suspended(each.name)
    ]


def _family(device: str) -> list[mapper.Mapping]:
    """From the bottom up: the volume's parts and pool, itself, and its classic snapshots."""
    tops = [device, f"{device}-tpool", *(each.name for each in stacks.upwards(f"{device}-real"))]
    return stacks.downwards(*tops)
