"""Which mounts are a volume's. The kernel alone answers, so a volume detaches even when LVM cannot."""

import errno
import logging
from pathlib import Path

from csi_driver.errors import InvalidRequest, WrongState
from csi_driver.host import mapper, mounts
from csi_driver.host.mounts import Mount
from csi_driver.volumes import ids

log = logging.getLogger(__name__)

# A raw block volume is staged as this file in the staging directory.
STAGED_NODE = "headroom-device"


def view_name(id_: str) -> str:
    return f"headroom.readonly-{ids.lv_name_of(id_)}"


def belongs(mount: Mount, id_: str) -> bool:
    """A volume's device, and its read-only view, are named after its logical volume."""
    return bool(ids.kind_of(id_) and mount.device and mount.device.name.endswith(f"-{ids.lv_name_of(id_)}"))


def mounts_of(id_: str) -> list[Mount]:
    return [mount for mount in mounts.table() if belongs(mount, id_)]


def mount_at(path: Path, id_: str) -> Mount | None:
    """The volume's mount at this path, or in it if it is where a raw block volume is staged."""
    return next((m for p in (path, path / STAGED_NODE) if (m := mounts.at(p)) and belongs(m, id_)), None)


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
    if path.is_symlink() or mounts.at(path):
        return
    if path.is_file() and path.stat().st_size == 0:
        path.unlink()
    elif path.is_dir() and not any(path.iterdir()):
        path.rmdir()
    elif path.exists():
        log.warning("leaving %r, which is not empty", str(path))


def unmount(path: Path, id_: str) -> bool:
    """Unmount the volume from this path. False if it was not there."""
    found = False
    while (mount := mounts.at(path)) and belongs(mount, id_):
        mounts.unmount(path)
        found = True
    if mount and any(other.point == path for other in mounts_of(id_)):
        raise WrongState(f"something else is mounted over {id_} at {str(path)!r}")
    return found


def drop_view(id_: str) -> bool:
    """Remove the volume's read-only view if nothing is published from it. False if nothing was removed."""
    name = view_name(id_)
    if not mapper.by_name(name) or any(
        mount.device and mount.device.name == name for mount in mounts_of(id_)
    ):
        return False
    mapper.remove(name)
    return True
