"""The filesystems that volumes can hold: one class each."""

import os
import re
from abc import ABC, abstractmethod
from pathlib import Path

from csi_driver.errors import ProgramFailed, Unavailable
from csi_driver.host import btrfs
from csi_driver.host.programs import run, run_hot

# Each with the first long-term kernel that is trusted with it. xfsprogs ships presets for this purpose,
# but mkfs.xfs 6.1 cannot parse its own.
_XFS_FEATURES = (
    ("-m", "reflink", (4, 19)),
    ("-m", "rmapbt", (4, 19)),
    ("-m", "bigtime", (5, 10)),
    ("-m", "inobtcount", (5, 10)),
    ("-i", "nrext64", (6, 1)),
    ("-i", "exchange", (6, 18)),
    ("-n", "parent", (6, 18)),
    ("-m", "metadir", (6, 18)),
)


class Filesystem(ABC):
    name: str
    min_bytes: int
    mount_options: tuple[str, ...] = ()

    @abstractmethod
    def make(self, device: Path, size_bytes: int) -> None:
        """Format, over whatever is there. Nothing is discarded first: that can take minutes."""

    @abstractmethod
    def grow(self, device: Path, mount_point: Path) -> None:
        """Fill the device, while mounted."""

    def set_apart(self, device: Path) -> None:  # noqa: B027
        """Make a copy fit to be mounted beside its source."""


class Ext4(Filesystem):
    name = "ext4"
    min_bytes = 2 << 20

    def make(self, device: Path, size_bytes: int) -> None:
        # Below 512 MiB mke2fs would choose 1 KiB blocks, and keep them however far the volume grows.
        usage = ["-T", "default"] if 64 << 20 <= size_bytes < 512 << 20 else []
        run_hot("mkfs.ext4", "-q", "-F", "-m", "0", "-E", "nodiscard", *usage, str(device))

    def grow(self, device: Path, mount_point: Path) -> None:
        run("resize2fs", str(device))


class Xfs(Filesystem):
    name = "xfs"
    min_bytes = 300 << 20
    # A copy has the UUID of its source, and changing it needs a clean log, which a snapshot lacks.
    mount_options = ("nouuid",)

    def make(self, device: Path, size_bytes: int) -> None:
        try:
            usage = run_hot("mkfs.xfs")
        except ProgramFailed as error:
            usage = error.stderr
        if "Usage" not in usage:
            raise Unavailable(f"mkfs.xfs does not say which features it has: {usage.strip()}")
        run_hot("mkfs.xfs", "-q", "-f", "-K", *xfs_features_off(os.uname().release, usage), str(device))

    def grow(self, device: Path, mount_point: Path) -> None:
        run("xfs_growfs", "-d", str(mount_point))


class Btrfs(Filesystem):
    name = "btrfs"
    # mkfs.btrfs makes smaller ones, but the kernel grows none to less than this.
    min_bytes = 256 << 20

    def make(self, device: Path, size_bytes: int) -> None:
        run_hot("mkfs.btrfs", "-q", "-f", "-K", str(device))

    def grow(self, device: Path, mount_point: Path) -> None:
        run("btrfs", "filesystem", "resize", "max", str(mount_point))

    def set_apart(self, device: Path) -> None:
        btrfs.renew_uuid(device)


FILESYSTEMS: dict[str, Filesystem] = {each.name: each for each in (Ext4(), Xfs(), Btrfs())}
DEFAULT_FILESYSTEM = Ext4.name


def xfs_features_off(kernel_release: str, usage: str) -> list[str]:
    """Flags against the features that this mkfs.xfs knows, and may turn on, and this kernel lacks."""
    kernel = tuple(int(number) for number in re.findall(r"\d+", kernel_release)[:2])
    return [
        word
        for flag, feature, since in _XFS_FEATURES
        if kernel < since and f"{feature}=" in usage
        for word in (flag, f"{feature}=0")
    ]


def probe(device: Path) -> str | None:
    """The kind of signature on the device. None if there is none, or if it cannot be read."""
    try:
        output = run_hot("blkid", "--probe", "--output", "export", str(device))
    except ProgramFailed as error:
        if error.status == 2 and not error.stderr:
            return None
        raise
    found = dict(line.partition("=")[::2] for line in output.splitlines())
    return found.get("TYPE") or found.get("PTTYPE")


def clear_signatures(device: Path) -> None:
    run_hot("wipefs", "--all", "--force", "--quiet", str(device))
