"""LVM commands on a volume whose filesystem someone else has frozen, as backup hooks do.

LVM freezes a filesystem to suspend its volume, and older kernels refuse a second freeze. LVM then leaves its
work half done. But it goes on if it finds the volume suspended already, and leaves the filesystem frozen.

A thin volume is the exception. If LVM finds it suspended, it records a snapshot that it never asks the pool
to make, and the pool then refuses every change.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from csi_driver.errors import Busy, ProgramFailed, WrongState
from csi_driver.host import mapper, throttle
from csi_driver.host.programs import Overran
from csi_driver.lvm.model import LogicalVolume
from csi_driver.waiting import poll

# A driver that has just started may still be resuming what the last one left suspended.
RESUME_SECONDS = 10.0


@contextmanager
def suspendable(lv: LogicalVolume) -> Iterator[None]:
    """For one command that suspends the volume."""
    with throttle.lifted(mapper.by_name(lv.device_name)), _despite_a_freeze(lv):
        yield


@contextmanager
def _despite_a_freeze(lv: LogicalVolume) -> Iterator[None]:
    name = lv.device_name
    if lv.is_thin:
        _await_resumption(lv)
    if not mapper.open_count(name) or mapper.is_suspended(name) or not _is_frozen(name):
        yield
        return
    if lv.is_thin:
        raise WrongState(
            f"the filesystem on {lv.full_name} is frozen, and this kernel cannot take a thin snapshot of it "
            "then. Leave it thawed: the snapshot freezes it by itself"
        )
    try:
        mapper.suspend(name, freeze=False)
        yield
    finally:
        mapper.resume(name)


def _await_resumption(lv: LogicalVolume) -> None:
    if not poll(lambda: not mapper.is_suspended(lv.device_name), RESUME_SECONDS, pause=0.1):
        raise Busy(f"{lv.full_name} is suspended")


def _is_frozen(name: str) -> bool:
    """The kernel tells only by refusing. Should the driver die here, its next start resumes the volume."""
    try:
        mapper.suspend(name, freeze=True)
    except ProgramFailed as error:
        if "Device or resource busy" in error.stderr:
            return True
        raise
    except Overran as error:  # Though killed, it goes on writing the filesystem out, and may then suspend.
        error.ended.add_done_callback(lambda _: mapper.resume(name))
        raise
    finally:
        mapper.resume(name)
    return False
