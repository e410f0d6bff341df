"""The guard around an LVM command that suspends a live volume or pool. `commands` applies it.

LVM writes a volume's filesystem out to suspend it, which must not wait behind a ceiling on I/O. And an LVM
that is killed leaves the volume suspended. Only its metadata then tells whether the old tables or the new
ones are right, so the volume is resumed by a refresh.

Someone else may have frozen the filesystem, as backup hooks do. Older kernels refuse a second freeze, and LVM
then leaves its work half done. But it goes on if it finds the volume suspended already, and leaves the
filesystem frozen. A thin volume is the exception. If LVM finds it suspended, it records a snapshot that it
never asks the pool to make, and the pool then refuses every change.
"""

import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from csi_driver.errors import Busy, HeadroomError, ProgramFailed, WrongState
from csi_driver.host import mapper, stacks, throttle
from csi_driver.host.programs import Overran
from csi_driver.lvm.changes.run import change
from csi_driver.lvm.model import LogicalVolume, Scope, device_name
from csi_driver.waiting import backoff, in_thread, poll

log = logging.getLogger(__name__)

# A driver that has just started may still be resuming what the last one left suspended.
RESUME_SECONDS = 10.0
# The command's caller waits so long. After that the tries go on without it.
WAIT_SECONDS = 10.0
MAX_PAUSE_SECONDS = 30.0

_lock = threading.Lock()
# The devices for which a thread is trying.
_resuming: set[str] = set()


def suspendable(lv: LogicalVolume) -> AbstractContextManager[None]:
    """For a command that suspends the volume or pool. It may be nested. LVM suspends a classic snapshot
    together with its origin, and freezes the filesystem of an origin only."""
    if lv.active is None:  # There is no device-mapper.
        return nullcontext()
    name = lv.origin if lv.is_classic_snapshot else lv.name
    is_origin = mapper.target_status(device_name(lv.group, name), "snapshot-origin") is not None
    return _guarded(lv, name, freezes=is_origin)


def freezable(lv: LogicalVolume) -> AbstractContextManager[None]:
    """`suspendable` for a command that takes a snapshot of the volume."""
    if lv.is_thin and not poll(lambda: not mapper.is_suspended(lv.device_name), RESUME_SECONDS, pause=0.1):
        raise Busy(f"{lv.full_name} is suspended")
    return _guarded(lv, lv.name, freezes=True)


@contextmanager
def _guarded(lv: LogicalVolume, name: str, freezes: bool) -> Iterator[None]:
    device = device_name(lv.group, name)
    # A pool's volumes rest on a hidden device, and not on the one that has its name.
    users = stacks.upwards(device, f"{device}-tpool")
    with throttle.lifted(*users), resuming_after_a_failure(lv.scope, lv.group, name):
        is_frozen = freezes and _is_frozen(device)
        if is_frozen and lv.is_thin:
            raise WrongState(
                f"the filesystem on {lv.full_name} is frozen, and this kernel cannot take a thin snapshot of "
                "it then. Leave it thawed: the snapshot freezes it by itself"
            )
        if is_frozen:
            mapper.suspend(device, freeze=False)
        yield
        if is_frozen:
            mapper.resume(device)


@contextmanager
def at_rest(device: str) -> Iterator[None]:
    """For giving a RAID volume, or an array under a thin pool, a new table. It belongs inside a guard that
    resumes the volume or pool after a failure.

    The kernel reads the legs' states when the table is loaded, and LVM waits for the writes that are under
    way only after that. If one of them then fails, the new array has the leg as in sync without it.

    A pool is held as a whole. If a kill left a part suspended under a running pool, LVM would hang."""
    has_array = any(mapper.target_status(device + part, "raid") for part in ("", "_tdata", "_tmeta"))
    if mapper.is_live(f"{device}-tpool"):
        device += "-tpool"
    is_running = has_array and not mapper.is_suspended(device)
    if is_running:
        mapper.suspend(device, freeze=False)
    yield
    if is_running:
        mapper.resume(device)


def _is_frozen(device: str) -> bool:
    """The kernel tells only by refusing. Should the driver die here, its next start resumes the volume."""
    if not mapper.open_count(device) or mapper.is_suspended(device):
        return False
    try:
        mapper.suspend(device, freeze=True)
    except ProgramFailed as error:
        if "Device or resource busy" in error.stderr:
            return True
        raise
    finally:
        mapper.resume(device)
    return False


@contextmanager
def resuming_after_a_failure(scope: Scope, group: str, volume: str) -> Iterator[None]:
    """For a command on this volume or pool. It costs nothing unless the command fails."""
    try:
        yield
    except (HeadroomError, OSError) as error:
        ended = error.ended if isinstance(error, Overran) else None
        if ended or _suspended(device_name(group, volume)):
            wait([in_thread(lambda: _resume(scope, group, volume, ended))], WAIT_SECONDS)
        raise


def _resume(scope: Scope, group: str, volume: str, ended: Future[Any] | None) -> None:
    device, failures = device_name(group, volume), 0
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
            failures += 1
            time.sleep(backoff(failures, 1, MAX_PAUSE_SECONDS))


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
