"""What the kernel says of a mounted filesystem."""

import errno
import os
from enum import Enum

from csi_driver.health.conditions import Condition
from csi_driver.host import mount_table
from csi_driver.host.filesystems import FILESYSTEMS
from csi_driver.host.mount_table import Mount
from csi_driver.node import Volume

# Newer kernels stop ext4 without making it `ro`, and list one of these.
_STOPPED = frozenset({"emergency_ro", "shutdown"})


class FilesystemState(Enum):
    SOUND = ""
    HAS_ERRORS = "the filesystem has recorded errors"
    READ_ONLY = "errors have made the filesystem read-only"
    SHUT_DOWN = "the filesystem does not answer: it has shut down after an error"

    @property
    def is_dead(self) -> bool:
        """Whether it is of no further use until it is mounted anew."""
        return self in (FilesystemState.READ_ONLY, FilesystemState.SHUT_DOWN)

    def condition(self, volume: Volume) -> Condition | None:
        if self is FilesystemState.SOUND:
            return None
        advice = (
            f"Stop all users of /dev/{volume.lv.full_name}, so that it is unstaged. Staging it again repairs "
            "what is safe to repair. The kernel's log has the cause."
        )
        if self.is_dead:
            return Condition("error", self.value, advice, "FilesystemStopped")
        return Condition("warning", self.value, advice, "FilesystemErrors")


def of_mount(mount: Mount) -> FilesystemState:
    """For a mount that no other covers."""
    if mount.is_node or mount.device is None:
        return FilesystemState.SOUND
    try:
        mount.point.stat()
    except OSError:
        # Else it was unmounted a moment ago.
        if mount_table.at(mount.point) == mount:
            return FilesystemState.SHUT_DOWN
    if mount.fs_options & _STOPPED or ("ro" in mount.fs_options and not mount.read_only):
        return FilesystemState.READ_ONLY
    filesystem = FILESYSTEMS.get(mount.fs_type)
    if filesystem and filesystem.error_count(mount.device.path):
        return FilesystemState.READ_ONLY if _refuses_attributes(mount) else FilesystemState.HAS_ERRORS
    return FilesystemState.SOUND


def _refuses_attributes(mount: Mount) -> bool:
    """Some kernels stop ext4 and show it in no option. It then fails even this read."""
    try:
        os.getxattr(mount.point, "user.headroom")
    except OSError as error:
        return error.errno == errno.EIO
    return False
