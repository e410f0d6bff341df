"""Which mounts are a volume's. The kernel alone answers, so a volume detaches even when LVM cannot."""

import errno
import logging
from collections.abc import Callable
from pathlib import Path

from csi_driver.errors import InvalidRequest, WrongState
from csi_driver.host import mapper, mount_table, mounts, throttle
from csi_driver.host.mount_table import Mount
from csi_driver.metadata import ids

log = logging.getLogger(__name__)

# A raw block volume is staged as this file in the staging directory.
STAGED_NODE = "headroom-device"


def belongs(mount: Mount, id_: str) -> bool:
    """A volume's device, and those of the layers above it, are named after its logical volume."""
    return bool(ids.kind_of(id_) and mount.device and mount.device.name.endswith(f"-{ids.lv_name_of(id_)}"))


def mounts_of(id_: str) -> list[Mount]:
    numbers = mapper.numbers_named(f"-{ids.lv_name_of(id_)}")
    return [mount for mount in mount_table.of_devices(numbers) if belongs(mount, id_)]


def mount_at(path: Path, id_: str) -> Mount | None:
    """The volume's mount at this path, or in it if it is where a raw block volume is staged."""
    return next((m for p in (path, path / STAGED_NODE) if (m := mount_table.at(p)) and belongs(m, id_)), None)


def real(path: Path) -> Path:
    """The path as the mount table spells it. Links above it are the host's own; it may not be one itself."""
    try:
        resolved = path.parent.resolve() / path.name
        if resolved.is_symlink():
            raise InvalidRequest(f"{str(path)!r} is a symbolic link")
    except (OSError, RuntimeError) as error:
        # A filesystem that has shut down fails every look at it, and must still be unmounted.
        if getattr(error, "errno", None) != errno.EIO:
            raise InvalidRequest(f"cannot use the path {str(path)!r}: {error}") from error
    return resolved


def make_point(path: Path, is_file: bool) -> None:
    """Make a file or a directory to mount on."""
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
            if is_file:
                path.touch(mode=0o600, exist_ok=False)
            else:
                path.mkdir(mode=0o750)
    except OSError as error:
        raise InvalidRequest(f"cannot make {str(path)!r}: {error.strerror}") from error
    if path.is_symlink() or not (path.is_file() if is_file else path.is_dir()):
        raise WrongState(f"{str(path)!r} exists, and is not a {'file' if is_file else 'directory'}")


def remove_point(path: Path) -> None:
    """Remove what `make_point` made, unless something has been put into it."""
    if path.is_symlink() or mount_table.at(path):
        return
    if path.is_file() and path.stat().st_size == 0:
        path.unlink()
    elif path.is_dir() and not any(path.iterdir()):
        path.rmdir()
    elif path.exists():
        log.warning("leaving %r, which is not empty", str(path))


def unmount(path: Path, is_it: Callable[[Mount], bool]) -> bool:
    """Unmount a volume from this path. False if it was not there."""
    found = False
    # The node of a removed device is of use to nobody, and no longer tells whose it was.
    while (mount := mount_table.at(path)) and (mount.is_stale or is_it(mount)):
        with throttle.lifted(mount.device):
            mounts.unmount(path)
        found = True
    if mount and any(other.point == path and is_it(other) for other in mount_table.table()):
        raise WrongState(f"something else is mounted over the volume at {str(path)!r}")
    return found
