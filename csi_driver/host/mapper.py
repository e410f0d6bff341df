"""What the kernel says of device-mapper devices, and the few that are made without LVM."""

import contextlib
import os
import stat
from dataclasses import dataclass
from pathlib import Path

from csi_driver.host.programs import run_hot


@dataclass(frozen=True)
class Mapping:
    number: int
    name: str
    uuid: str
    size_bytes: int

    @property
    def path(self) -> Path:
        return Path("/dev/mapper", self.name)


def by_number(number: int) -> Mapping | None:
    sysfs = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}")
    try:
        name, uuid, sectors = ((sysfs / file).read_text().strip() for file in ("dm/name", "dm/uuid", "size"))
    except OSError:  # It is no such device, or is being removed.
        return None
    return Mapping(number, name, uuid, int(sectors) * 512)


def by_path(path: Path) -> Mapping | None:
    """The device that this node leads to now, which after a restart may not be the one it was made for."""
    try:
        status = path.stat()
    except OSError:
        return None
    return by_number(status.st_rdev) if stat.S_ISBLK(status.st_mode) else None


def by_name(name: str) -> Mapping | None:
    for file in Path("/sys/block").glob("dm-*/dev"):
        with contextlib.suppress(OSError):  # It was removed meanwhile.
            device = by_number(os.makedev(*map(int, file.read_text().split(":"))))
            if device and device.name == name:
                return device
    return None


def ensure_read_only_view(device: Mapping, name: str) -> Path:
    """A device of the same contents and size that refuses writes. A read-only mount of a node does not."""
    table = f"0 {device.size_bytes // 512} linear {os.major(device.number)}:{os.minor(device.number)} 0"
    view = by_name(name)
    if view is None:
        # By this UUID LVM takes it for a logical volume, and does not scan it for a tenant's own groups.
        run_hot("dmsetup", "create", name, "--uuid", f"LVM-{name}", "--readonly", "--table", table)
    elif view.size_bytes != device.size_bytes:
        run_hot("dmsetup", "reload", name, "--readonly", "--table", table)
        run_hot("dmsetup", "resume", name)
    elif by_path(view.path) != view:
        run_hot("dmsetup", "mknodes", name)
    return Path("/dev/mapper", name)


def remove(name: str) -> None:
    run_hot("dmsetup", "remove", "--retry", name)


def snapshot_fill(device: Mapping) -> float | None:
    """How full a classic snapshot is, from 0 to 1. None once it has overflowed or failed."""
    used, slash, size = run_hot("dmsetup", "status", device.name).split()[3].partition("/")
    return int(used) / int(size) if slash else None
