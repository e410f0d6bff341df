"""LVM commands on a volume whose filesystem someone else has frozen, as backup hooks do.

LVM freezes a filesystem to suspend its volume, and older kernels refuse a second freeze. LVM then leaves its
work half done. But it goes on if it finds the volume suspended already, and leaves the filesystem frozen.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from csi_driver.errors import ProgramFailed
from csi_driver.host import mapper
from csi_driver.lvm.state import LogicalVolume


@contextmanager
def suspendable(lv: LogicalVolume) -> Iterator[None]:
    """For one command that suspends the volume."""
    name = lv.device_name
    if not mapper.open_count(name) or mapper.is_suspended(name) or not _is_frozen(name):
        yield
        return
    try:
        mapper.suspend(name, freeze=False)
        yield
    finally:
        mapper.resume(name)


def _is_frozen(name: str) -> bool:
    """The kernel tells only by refusing. Should the driver die here, its next start resumes the volume."""
    try:
        mapper.suspend(name, freeze=True)
    except ProgramFailed as error:
        if "Device or resource busy" in error.stderr:
            return True
        raise
    finally:
        mapper.resume(name)
    return False
