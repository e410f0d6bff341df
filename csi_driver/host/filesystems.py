"""The filesystems that volumes can hold: one class each."""

import errno
import fcntl
import logging
import os
import re
import struct
import threading
from abc import ABC, abstractmethod
from pathlib import Path

from csi_driver.errors import Busy, InvalidRequest, ProgramFailed, Unavailable, WrongState
from csi_driver.host import blocks, btrfs, files
from csi_driver.host.mkfs_options import Options, arguments, items
from csi_driver.host.programs import run, run_hot, within_deadline

log = logging.getLogger(__name__)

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

# Fields of superblocks: where each lies on the device, and how it is packed.
_EXT4_LOG_BLOCK_BYTES = (0x418, "<I")
_EXT4_LOG_CLUSTER_BYTES = (0x41C, "<I")
_EXT4_MOUNT_TIME = (0x42C, "<I")
_EXT4_STATE = (0x43A, "<H")
_EXT4_COMPATIBLE = (0x45C, "<I")
_EXT4_INCOMPATIBLE = (0x460, "<I")
_XFS_SECTOR_BYTES = (102, ">H")
_XFS_IN_PROGRESS = (126, "B")
_BTRFS_SECTOR_BYTES = (0x10090, "<I")

_EXT4_CLEAN = 1
_EXT4_NEEDS_RECOVERY = 4
_EXT4_64BIT = 0x80
_EXT4_SPARSE_SUPER2 = 0x200
_EXT4_RESIZE_FS = 0x40086610
_EXT4_FEATURES = Path("/sys/fs/ext4/features")
_FSCK_DAMAGE_LEFT = 4

# Left alone, mkfs.xfs fits these parts to the node's processors. Each goes with the settings that size it.
_XFS_CONCURRENCY = {"-d": {"concurrency", "agcount", "agsize"}, "-l": {"concurrency", "size"}}

_trying = threading.Lock()


def _field(device: Path, field: tuple[int, str]) -> int:
    offset, packing = field
    return int(struct.unpack_from(packing, blocks.head(device), offset)[0])


class Filesystem(ABC):
    name: str
    min_bytes: int
    mount_options: tuple[str, ...] = ()
    # What a person runs on a damaged one.
    repair_program: str
    # Where its superblock begins to say what it is, and with which bytes.
    magic: tuple[int, bytes]
    # With these mkfs writes nothing.
    trial_flags: tuple[str, ...] = ()

    def has_magic(self, head: bytes) -> bool:
        offset, magic = self.magic
        return head.startswith(magic, offset)

    @abstractmethod
    def sector_bytes(self, device: Path) -> int:
        """The largest logical sector of a disk on which this filesystem can be mounted."""

    @abstractmethod
    def mkfs_arguments(self, size_bytes: int, options: Options) -> list[str]:
        """The driver's own, joined with a user's. Nothing is discarded first: that can take minutes."""

    def make(self, device: Path, size_bytes: int, options: Options) -> None:
        """Format, over whatever is there."""
        run_hot(f"mkfs.{self.name}", *self.mkfs_arguments(size_bytes, options), str(device))

    def try_options(self, size_bytes: int, options: Options) -> None:
        """Have mkfs judge them, on an empty file in memory. One at a time, as each takes memory."""
        if why := self.why_useless(options):
            raise InvalidRequest(f"mkfsOptions: {why}")
        with _trying, os.fdopen(os.memfd_create("trial"), "wb") as file:
            file.truncate(size_bytes)
            words = (*self.trial_flags, *self.mkfs_arguments(size_bytes, options))
            try:
                run_hot(f"mkfs.{self.name}", *words, f"/proc/{os.getpid()}/fd/{file.fileno()}")
            except ProgramFailed as error:
                said = " ".join(error.stderr.partition("Usage:")[0].split())
                raise InvalidRequest(f"mkfs.{self.name} refuses mkfsOptions: {said}") from None

    def why_useless(self, options: Options) -> str | None:
        """For options that mkfs takes, but with which a volume would not mount or grow."""
        return None

    def why_it_cannot_grow(self, device: Path, size_bytes: int) -> str | None:
        """While it is mounted, to this size."""
        return None

    def was_never_mounted(self, device: Path) -> bool:
        """False if it does not tell."""
        return False

    @abstractmethod
    def grow(self, device: Path, mount_point: Path) -> None:
        """Fill the device, while mounted."""

    def set_apart(self, device: Path) -> None:  # noqa: B027
        """Make a copy fit to be mounted beside its source."""

    def is_half_made(self, device: Path) -> bool:
        """Whether it has its signature, though mkfs did not end. Most kinds write the signature last."""
        return False

    def repair(self, device: Path) -> bool:
        """Before a mount: mend what is safe to mend, if anything. False if the damage needs a person."""
        return True

    def error_count(self, device: Path) -> int:
        """While it is mounted: the errors that it has recorded since it was last checked."""
        return 0


class Ext4(Filesystem):
    name = "ext4"
    min_bytes = 2 << 20
    repair_program = "e2fsck -f"
    magic = (0x438, b"\x53\xef")
    trial_flags = ("-n",)

    def sector_bytes(self, device: Path) -> int:
        return 1024 << min(_field(device, _EXT4_LOG_BLOCK_BYTES), 6)

    def repair(self, device: Path) -> bool:
        # The journal may hold an error that has not reached the superblock.
        replay = _field(device, _EXT4_INCOMPATIBLE) & _EXT4_NEEDS_RECOVERY
        if _field(device, _EXT4_STATE) == _EXT4_CLEAN and not replay:
            return True
        try:
            # It can take hours, and should not be killed halfway.
            run("e2fsck", "-p", str(device), bounded=False)
        except ProgramFailed as error:
            if error.status < 0:
                raise
            if error.status == _FSCK_DAMAGE_LEFT:
                return False
            # If e2fsck could not run, as when it is older than the filesystem, the kernel judges.
            log.warning("checked %s: %s", device, error)
        return True

    def error_count(self, device: Path) -> int:
        try:
            return int(files.attribute(f"/sys/fs/ext4/{device.name}/errors_count"))
        except FileNotFoundError:  # It has just been unmounted.
            return 0

    def mkfs_arguments(self, size_bytes: int, options: Options) -> list[str]:
        # Below 512 MiB mke2fs would choose 1 KiB blocks, and keep them however far the volume grows.
        usage = ["-T", "default"] if 64 << 20 <= size_bytes < 512 << 20 and "-T" not in dict(options) else []
        # It heeds only the last -E.
        extended = ",".join(["nodiscard", *(value for flag, value in options if flag == "-E")])
        others = arguments([option for option in options if option[0] != "-E"])
        return ["-q", "-F", "-m", "0", "-E", extended, *usage, *others]

    def why_useless(self, options: Options) -> str | None:
        features = _ext4_features(options)
        if "sparse_super2" in features:
            return "an ext4 with sparse_super2 cannot grow while it is mounted"
        folds = "casefold" in features or any(each.startswith("encoding=") for each in items(options, "-E"))
        # The directory is missing until the kernel has loaded ext4.
        if folds and _EXT4_FEATURES.exists() and not (_EXT4_FEATURES / "casefold").exists():
            return "this node's kernel mounts no ext4 with casefold, which `-E encoding` also turns on"
        return None

    def why_it_cannot_grow(self, device: Path, size_bytes: int) -> str | None:
        if _field(device, _EXT4_COMPATIBLE) & _EXT4_SPARSE_SUPER2:
            return "it was made with sparse_super2. Copy its files to a larger volume"
        most = self.sector_bytes(device) << 32
        if size_bytes >= most and not _field(device, _EXT4_INCOMPATIBLE) & _EXT4_64BIT:
            return f"it was made without 64bit, and must stay below {most} bytes"
        return None

    def was_never_mounted(self, device: Path) -> bool:
        return not _field(device, _EXT4_MOUNT_TIME)

    def grow(self, device: Path, mount_point: Path) -> None:
        """resize2fs would ask the same of the kernel, but at the device's first mount, be it read-only."""
        try:
            within_deadline(lambda: self._resize(device, mount_point), "the ext4 did not grow in time")
        except OSError as error:
            if error.errno == errno.EBUSY:
                raise Busy("the ext4 is still growing") from None
            raise WrongState(f"the kernel did not grow the ext4 ({error}); its log says why") from None

    def _resize(self, device: Path, mount_point: Path) -> None:
        with device.open("rb", buffering=0) as file:
            size_bytes, number = file.seek(0, os.SEEK_END), os.fstat(file.fileno()).st_rdev
        cluster_bytes = 1024 << _field(device, _EXT4_LOG_CLUSTER_BYTES)
        count = (size_bytes - size_bytes % cluster_bytes) // self.sector_bytes(device)
        with files.opened_directory(mount_point) as descriptor:
            if os.fstat(descriptor).st_dev != number:
                raise WrongState(f"something else is mounted over the volume at {str(mount_point)!r}")
            fcntl.ioctl(descriptor, _EXT4_RESIZE_FS, struct.pack("Q", count))


def _ext4_features(options: Options) -> set[str]:
    """Those that the options turn on. The last word on each counts."""
    features: set[str] = set()
    for word in map(str.lower, items(options, "-O")):
        if word in ("none", "clear"):
            features.clear()
        elif word.startswith(("^", "-")):
            features.discard(word[1:])
        else:
            features.add(word)
    return features


class Xfs(Filesystem):
    name = "xfs"
    min_bytes = 300 << 20
    # A copy has the UUID of its source, and changing it needs a clean log, which a snapshot lacks.
    mount_options = ("nouuid",)
    repair_program = "xfs_repair"
    magic = (0, b"XFSB")
    trial_flags = ("-N",)

    def sector_bytes(self, device: Path) -> int:
        return _field(device, _XFS_SECTOR_BYTES)

    def is_half_made(self, device: Path) -> bool:
        # The kernel mounts none that has this flag, so it has never been used.
        return _field(device, _XFS_IN_PROGRESS) == 1

    def mkfs_arguments(self, size_bytes: int, options: Options) -> list[str]:
        try:
            usage = run_hot("mkfs.xfs")
        except ProgramFailed as error:
            usage = error.stderr
        if "Usage" not in usage:
            raise Unavailable(f"mkfs.xfs does not say which features it has: {usage.strip()}")
        fixed = xfs_concurrency_off(usage, options)
        # It refuses a setting that is given twice.
        for setting in re.findall(r"\w+=", ",".join(value for flag, value in options if flag != "-L")):
            usage = usage.replace(setting, "")
        return ["-q", "-f", "-K", *xfs_features_off(os.uname().release, usage), *fixed, *arguments(options)]

    def grow(self, device: Path, mount_point: Path) -> None:
        run("xfs_growfs", "-d", str(mount_point))


class Btrfs(Filesystem):
    name = "btrfs"
    # mkfs.btrfs makes smaller ones, but the kernel grows none to less than this.
    min_bytes = 256 << 20
    repair_program = "btrfs check"
    magic = (0x10040, b"_BHRfS_M")

    def sector_bytes(self, device: Path) -> int:
        return _field(device, _BTRFS_SECTOR_BYTES)

    def mkfs_arguments(self, size_bytes: int, options: Options) -> list[str]:
        return ["-q", "-f", "-K", *arguments(options)]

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


def xfs_concurrency_off(usage: str, options: Options) -> list[str]:
    """Flags that make the same filesystem on every node, for the parts that the options do not size."""
    return [
        word
        for flag, settings in _XFS_CONCURRENCY.items()
        if "concurrency=" in usage
        and not settings & {each.partition("=")[0] for each in items(options, flag)}
        for word in (flag, "concurrency=0")
    ]


def probe(device: Path, only: str | None = None) -> str | None:
    """The kind of signature on the device. None if there is none, or if it cannot be read. A file's bytes
    can look like a second signature, so a caller who knows the kind asks for that one `only`."""
    kinds = ["--match-types", only, "--no-part-details"] if only else []
    try:
        output = run_hot("blkid", "--probe", "--output", "export", *kinds, str(device))
    except ProgramFailed as error:
        if error.status == 2 and not error.stderr:
            return None
        if error.status == 8:
            return "several signatures"
        raise
    found = dict(line.partition("=")[::2] for line in output.splitlines())
    return found.get("TYPE") or found.get("PTTYPE")


def found_on(device: Path) -> list[str]:
    """The kinds of contents that it has. Signatures alone would overlook a filesystem whose superblock is
    damaged or cannot be read."""
    head = blocks.head(device)
    for each in FILESYSTEMS.values():
        if each.has_magic(head):
            return [each.name]
    return list(dict.fromkeys(signatures(device)))


def signatures(device: Path) -> list[str]:
    """The kinds of all that it has. Where there are several, some versions of the probe find none."""
    return run_hot("wipefs", "--no-act", "--noheadings", "--output=TYPE", str(device)).split()


def clear_signatures(device: Path) -> None:
    run_hot("wipefs", "--all", "--force", "--quiet", str(device))
