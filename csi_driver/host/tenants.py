"""Which block devices show what tenants write. No disk is read, and each device is looked into once."""

import contextlib
import os
import re
import stat
from collections.abc import Iterator, Set
from pathlib import Path
from typing import NamedTuple

from csi_driver.host import devices, files, mount_table, udev

# The kinds that are built on other devices, and may come at any moment.
STACKED = ("dm-", "loop", "md")
_STACKED_NAME = re.compile(rf"({'|'.join(STACKED)})\d+")


class Census(NamedTuple):
    """Whole devices, by the kernel's names."""

    # Those of the stacked kinds that are the host's own.
    own: frozenset[str]
    # Our volumes and all that rests on them, and loop devices that have no file yet.
    theirs: frozenset[str]


# By inodes in sysfs, which are not used again: whether each device is a tenant's, and the logical volumes.
_verdicts: dict[int, bool] = {}
_volumes: set[int] = set()


def census(with_volumes: bool) -> Census:
    """Unless `with_volumes`, logical volumes are in neither set."""
    global _verdicts, _volumes
    with os.scandir("/sys/block") as entries:
        names = {entry.inode(): entry.name for entry in entries}
    known, volumes = _verdicts, names.keys() & _volumes
    kept, own, theirs = {}, set(), set()
    for inode in names.keys() - (() if with_volumes else volumes):
        name = names[inode]
        try:
            # A loop device outlives its file, but this directory does not.
            key = Path(f"/sys/block/{name}/loop").stat().st_ino if name.startswith("loop") else inode
            if key not in known and _is_volume(name):
                volumes.add(inode)
            if inode in volumes and not with_volumes:
                continue
            is_theirs, lasts = (known[key], True) if key in known else _judge(name, inode in volumes)
        except OSError:  # It has gone, or is a loop device with no file.
            is_theirs, lasts = name.startswith(STACKED), False
        if lasts:
            kept[key] = is_theirs
        if is_theirs:
            theirs.add(name)
        elif _STACKED_NAME.fullmatch(name):
            own.add(name)
    _verdicts, _volumes = kept, volumes
    return Census(frozenset(own), frozenset(theirs))


def _is_volume(name: str) -> bool:
    return name.startswith("dm-") and files.attribute(f"/sys/block/{name}/dm/uuid").startswith("LVM-")


def _judge(name: str, is_volume: bool) -> tuple[bool, bool]:
    """Whether it is a tenant's, and whether that holds for as long as the device does."""
    entry = Path("/sys/block", name)
    is_mapped = name.startswith("dm-")
    if is_mapped and udev.OUR_DEVICE.fullmatch(files.attribute(f"{entry}/dm/name")):
        return True, True
    if devices.our_volume_under_entry(entry) or (name.startswith("loop") and _is_in_our_btrfs(entry)):
        # An array that is stopped can be made anew of other disks.
        return True, is_mapped or name.startswith("loop")
    if is_mapped:  # It may have no table yet, and a volume may be adopted.
        return False, not is_volume and any((entry / "slaves").iterdir())
    return False, name.startswith("loop") or (entry / "device").exists()


def _is_in_our_btrfs(loop: Path) -> bool:
    """A file there has the number of no block device, and each subvolume has one of its own."""
    filesystem = devices.backing_of(loop).filesystem
    if os.major(filesystem):
        return False
    file = Path(files.attribute(f"{loop}/loop/backing_file"))
    return any(
        file.is_relative_to(mount.point) or mount.point.stat().st_dev == filesystem
        for mount in mount_table.table()
        if mount.fs_type == "btrfs" and mount.device and udev.OUR_DEVICE.fullmatch(mount.device.name)
    )


def paths_to(names: Set[str]) -> frozenset[str]:
    """Every node and link in /dev for the devices of these names, and for their partitions."""
    numbers = set()
    for entry in (Path("/sys/class/block", name) for name in names):
        with contextlib.suppress(OSError):  # It has gone.
            for file in (entry / "dev", *entry.glob(f"{entry.name}*/dev")):
                numbers.add(files.number_in(files.attribute(str(file))))
    found = _block_nodes("/dev", Path("/dev").stat().st_dev) if numbers else ()
    return frozenset(path for path, number in found if number in numbers)


def _block_nodes(directory: str, filesystem: int) -> Iterator[tuple[str, int]]:
    """As LVM walks /dev."""
    with contextlib.suppress(OSError), os.scandir(directory) as entries:
        for entry in (each for each in entries if not each.name.startswith(".")):
            with contextlib.suppress(OSError):
                status = entry.stat()
                if stat.S_ISBLK(status.st_mode):
                    yield entry.path, status.st_rdev
                elif entry.is_dir(follow_symlinks=False) and status.st_dev == filesystem:
                    yield from _block_nodes(entry.path, filesystem)
