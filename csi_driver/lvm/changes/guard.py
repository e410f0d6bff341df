"""The guard around an LVM command that suspends a live volume or pool. `commands` applies it.

LVM writes a volume's filesystem out to suspend it, which must not wait behind a ceiling on I/O. And an LVM
that is killed leaves the volume suspended.

Someone else may have frozen the filesystem, as backup hooks do. Older kernels refuse a second freeze, and LVM
then leaves its work half done. But it goes on if it finds the volume suspended already, and leaves the
filesystem frozen. A thin volume is the exception. If LVM finds it suspended, it records a snapshot that it
never asks the pool to make, and the pool then refuses every change.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from csi_driver.errors import Busy, ProgramFailed, WrongState
from csi_driver.host import mapper, stacks, throttle
from csi_driver.lvm.changes import resume
from csi_driver.lvm.model import LogicalVolume, device_name
from csi_driver.waiting import poll

# A driver that has just started may still be resuming what the last one left suspended.
RESUME_SECONDS = 10.0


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
    with throttle.lifted(*users), resume.after_a_failure(lv.scope, lv.group, name):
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
