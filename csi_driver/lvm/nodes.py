"""Device nodes on a host that runs udev.

LVM needs a node as soon as it has made a device, and a pod cannot wait for udev. But a node that LVM makes in
/dev/mapper is one that udev never replaces or removes, so it can come to lead to another volume. So the
driver's LVM makes its nodes in a directory of its own, and leaves /dev/mapper and /dev/GROUP to udev.
"""

import contextlib
import functools
import os
from pathlib import Path

from csi_driver.host import mapper, udev

# Under /dev, since /run allows no devices. LVM's scan skips names that start with a dot.
DIRECTORY = Path("/dev/.headroom")
_MAPPER = Path("/dev/mapper")


def prepare() -> None:
    """LVM also looks here for the dm-N that holds a disk. That is how it knows the paths of a multipath
    device, and which of two equal disks is in use."""
    DIRECTORY.mkdir(mode=0o700, exist_ok=True)
    # With names and not paths, as every command comes here.
    for name in set(os.listdir("/sys/block")) - set(os.listdir(DIRECTORY)):  # noqa: PTH208
        if name.startswith("dm-"):
            with contextlib.suppress(FileExistsError):
                (DIRECTORY / name).symlink_to(f"../{name}")


def remove_links_of(group: str) -> None:
    """For a group that is gone, and has no active volume. LVM makes no group while its directory exists."""
    devices = f"mapper/{group.replace('-', '--')}-*"
    for directory in (DIRECTORY / group, Path("/dev", group)):
        with contextlib.suppress(OSError):
            if links := [each for each in directory.iterdir() if each.readlink().match(devices)]:
                for link in links:
                    link.unlink()
                directory.rmdir()


@functools.cache
def _inherited() -> set[Path]:
    """The nodes that an earlier version made for our volumes. udev makes only links."""
    ours = (path for path in _MAPPER.glob("*") if udev.OUR_DEVICE.fullmatch(path.name))
    return {path for path in ours if not path.is_symlink()}


def remove_stale() -> None:
    """Remove each inherited node that no longer leads to its device. The others stay, as a mount may name
    one."""
    inherited = _inherited()
    for node in list(inherited):
        device = mapper.by_path(node)
        if device and device.name == node.name:
            continue
        inherited.discard(node)
        with contextlib.suppress(OSError):
            if not node.is_symlink():
                node.unlink()
                _remove_link_to(node)


def _remove_link_to(node: Path) -> None:
    match = udev.OUR_DEVICE.fullmatch(node.name)
    if match and match["group"]:
        link = Path("/dev", match["group"].replace("--", "-"), match["volume"])
        if link.readlink() == node:
            link.unlink()
            link.parent.rmdir()
