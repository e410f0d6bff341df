"""The filesystems that volumes can hold: one class each."""

import os
import re
from abc import ABC, abstractmethod
from pathlib import Path

from csi_driver.errors import ProgramFailed
from csi_driver.host.programs import locate, run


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
        run("mkfs.ext4", "-q", "-F", "-m", "0", "-E", "nodiscard", *usage, str(device))

    def grow(self, device: Path, mount_point: Path) -> None:
        run("resize2fs", str(device))


class Xfs(Filesystem):
    name = "xfs"
    min_bytes = 300 << 20
    # A copy has the UUID of its source, and changing it needs a clean log, which a snapshot lacks.
    mount_options = ("nouuid",)

    def make(self, device: Path, size_bytes: int) -> None:
        prefixes = [Path("/usr"), Path(locate("mkfs.xfs")).resolve().parent.parent]
        presets = [file for prefix in prefixes for file in prefix.glob("share/xfsprogs/mkfs/lts_*.conf")]
        preset = preset_for(os.uname().release, presets)
        run("mkfs.xfs", "-q", "-f", "-K", *(["-c", f"options={preset}"] if preset else []), str(device))

    def grow(self, device: Path, mount_point: Path) -> None:
        run("xfs_growfs", "-d", str(mount_point))


class Btrfs(Filesystem):
    name = "btrfs"
    min_bytes = 109 << 20

    def make(self, device: Path, size_bytes: int) -> None:
        run("mkfs.btrfs", "-q", "-f", "-K", str(device))

    def grow(self, device: Path, mount_point: Path) -> None:
        run("btrfs", "filesystem", "resize", "max", str(mount_point))

    def set_apart(self, device: Path) -> None:
        # The kernel takes two devices of one UUID for one filesystem.
        run("btrfstune", "-m", str(device))


FILESYSTEMS: dict[str, Filesystem] = {each.name: each for each in (Ext4(), Xfs(), Btrfs())}
DEFAULT_FILESYSTEM = Ext4.name


def preset_for(kernel_release: str, presets: list[Path]) -> Path | None:
    """xfsprogs ships the features of each long-term kernel. Take the newest that this kernel has."""

    def version(text: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", text)[:2]]

    ordered = sorted(presets, key=lambda preset: version(preset.name))
    supported = [preset for preset in ordered if version(preset.name) <= version(kernel_release)]
    return supported[-1] if supported else next(iter(ordered), None)


def probe(device: Path) -> str | None:
    """The kind of signature on the device. None if there is none, or if it cannot be read."""
    try:
        output = run("blkid", "--probe", "--output", "export", str(device))
    except ProgramFailed as error:
        if error.status == 2 and not error.stderr:
            return None
        raise
    found = dict(line.partition("=")[::2] for line in output.splitlines())
    return found.get("TYPE") or found.get("PTTYPE")


def clear_signatures(device: Path) -> None:
    run("wipefs", "--all", "--force", "--quiet", str(device))
