"""Trimming a mounted filesystem, in slices between which it can be unmounted."""

import errno
import fcntl
import os
import struct
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from csi_driver.host import files, mount_table, mounts, throttle
from csi_driver.host.mapper import Mapping, by_number
from csi_driver.host.mount_table import Mount

# A multiple of any pool's chunk, since only whole chunks go back.
SLICE_BYTES = 1 << 30

_FITRIM = 0xC0185879
_BTRFS_FS_INFO = 0x8400941F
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
    descriptor = os.open(mount.point, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if device.uuid not in _devices_under(descriptor, mount.fs_type):
            return False
        fcntl.ioctl(descriptor, _FITRIM, struct.pack("QQQ", start, length, 0))
    except OSError as error:
        if error.errno != errno.EINVAL or not start:
            raise
        return False  # The filesystem is smaller than its device.
    finally:
        os.close(descriptor)
    return True


def _devices_under(descriptor: int, fs_type: str) -> list[str]:
    """Their UUIDs. The open directory itself is asked, as a path can come to lead elsewhere."""
    numbers = [os.fstat(descriptor).st_dev]
    if fs_type == "btrfs":
        info = fcntl.ioctl(descriptor, _BTRFS_FS_INFO, bytes(1024))
        entries = Path("/sys/fs/btrfs", str(uuid.UUID(bytes=info[16:32]))).glob("devices/*/dev")
        numbers = [os.makedev(*map(int, each.read_text().split(":"))) for each in entries]
    return [device.uuid for device in map(by_number, numbers) if device]
