"""Trimming a mounted filesystem, in slices between which it can be unmounted."""

import errno
import fcntl
import struct
from collections.abc import Iterator
from contextlib import suppress

from csi_driver.host import files, mount_table, mounts, throttle
from csi_driver.host.mapper import Mapping
from csi_driver.host.mount_table import Mount

# A multiple of any pool's chunk, since only whole chunks go back.
SLICE_BYTES = 1 << 30

_FITRIM = 0xC0185879
_ALL_THE_REST = 1 << 62


def writable_mounts() -> dict[str, Mount]:
    """By the UUID of its device, the oldest such mount of each filesystem that no other covers."""
    with mounts.kept_mounted(None):  # A btrfs is opened to find its device.
        table = mount_table.table()
    topmost = reversed({mount.point: mount for mount in table}.values())
    return {
        mount.device.uuid: mount
        for mount in topmost
        if mount.device and not mount.is_node and "ro" not in mount.options | mount.fs_options
    }


def takes_discards(device: Mapping | None) -> bool:
    with suppress(OSError):  # It has gone.
        return bool(device and int(files.attribute(f"/sys/block/{device.path.name}/queue/discard_max_bytes")))
    return False


def trim(mount: Mount) -> Iterator[None]:
    """Yields after each slice, with nothing open. It ends early once the path leads somewhere else."""
    assert mount.device
    size = mount.device.size_bytes
    for start in range(0, size, SLICE_BYTES):
        # The addresses of a btrfs can lie beyond its device's size.
        length = SLICE_BYTES if start + SLICE_BYTES < size else _ALL_THE_REST
        with mounts.kept_mounted(mount.device), throttle.lifted(mount.device):
            if not _trim_slice(mount, mount.device, start, length):
                return
        yield


def _trim_slice(mount: Mount, device: Mapping, start: int, length: int) -> bool:
    now = mount_table.at(mount.point)
    if not (now and now.device and now.device.uuid == device.uuid):
        return False
    with files.opened_directory(mount.point) as descriptor:
        try:
            if all(each.uuid != device.uuid for each in mount_table.devices_under(descriptor, mount.fs_type)):
                return False
            fcntl.ioctl(descriptor, _FITRIM, struct.pack("QQQ", start, length, 0))
        except OSError as error:
            if error.errno != errno.EINVAL or not start:
                raise
            return False  # The filesystem is smaller than its device.
    return True
