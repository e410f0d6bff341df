"""The mount table, and mounting."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from csi_driver.errors import InvalidRequest, ProgramFailed, WrongState
from csi_driver.host import mapper
from csi_driver.host.programs import run, run_hot

# Options that belong to one mount and not to its filesystem.
_PER_MOUNT = frozenset(
    {"nosuid", "nodev", "noexec", "noatime", "nodiratime", "relatime", "strictatime", "nosymfollow"}
)
# Options that make mount(8) do something other than mount this device at this path.
_OPERATION = re.compile(
    r"r?bind|move|remount|nofail|(loop|offset|sizelimit|u?helper)(=.*)?|([xX]-mount|verity)\..*"
)
_OPTION = re.compile(r'(?:[^,"]|"[^"]*")+')


@dataclass(frozen=True)
class Mount:
    point: Path
    fs_type: str
    # The device-mapper device whose filesystem, or whose node, is mounted here.
    device: mapper.Mapping | None
    is_node: bool
    options: frozenset[str]

    @property
    def read_only(self) -> bool:
        return "ro" in self.options


def options_of(flags: list[str]) -> tuple[str, ...]:
    """Split mount flags into options at the commas outside quotes."""
    if any(flag.count('"') % 2 or not flag.isprintable() for flag in flags):
        raise InvalidRequest("a mount flag has an unclosed quote or a control character")
    options = tuple(option for flag in flags for option in _OPTION.findall(flag))
    if any(_OPERATION.fullmatch(option) for option in options):
        raise InvalidRequest(
            "mount flags cannot change what is mounted or how: bind, rbind, move, remount, nofail, loop, "
            "offset, sizelimit, helper, verity.* and X-mount.* are refused"
        )
    return options


def _rows() -> list[list[str]]:
    def unescaped(field: bytes) -> str:
        return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field))

    lines = Path("/proc/self/mountinfo").read_bytes().rstrip(b"\n").split(b"\n")
    return [[unescaped(field) for field in line.split(b" ")] for line in lines]


def _mount(row: list[str]) -> Mount:
    number, root, point, options = row[2:6]
    fs_type, source = row[-3:-1]
    is_node = fs_type in ("devtmpfs", "tmpfs") and root != "/"
    if is_node:
        device = mapper.by_path(Path(point))
    elif fs_type == "btrfs":  # Its device number is anonymous.
        device = mapper.by_path(Path(source))
    else:
        device = mapper.by_number(os.makedev(*map(int, number.split(":"))))
    return Mount(Path(point), fs_type, device, is_node and device is not None, frozenset(options.split(",")))


def table() -> list[Mount]:
    return [_mount(row) for row in _rows()]


def at(point: Path) -> Mount | None:
    """The topmost mount at exactly this path."""
    return next((_mount(row) for row in reversed(_rows()) if row[4] == str(point)), None)


def mount(device: Path, point: Path, fs_type: str, options: tuple[str, ...], own: tuple[str, ...]) -> None:
    """Mount with the caller's options and then our `own`."""
    try:
        _run_mount("-t", fs_type, "-o", ",".join((*options, *own)), str(device), str(point))
    except ProgramFailed as error:
        if options and "bad option" in error.stderr:
            raise InvalidRequest(
                f"the kernel refused the mount flags, or else the {fs_type} filesystem; its log says which"
            ) from None
        raise


def bind(source: Mount | Path, point: Path, options: tuple[str, ...] = (), read_only: bool = False) -> None:
    # Any option makes mount(8) set all of them anew, so those of the source are given again.
    inherited = source.options if isinstance(source, Mount) else frozenset()
    wanted = sorted(_PER_MOUNT & {*inherited, *options} - {"relatime"}) + ["ro"] * read_only
    path = source.point if isinstance(source, Mount) else source
    _run_mount("-o", ",".join(["bind", *wanted]), str(path), str(point))


def _run_mount(*arguments: str) -> None:
    run_hot("mount", "--no-mtab", "--no-canonicalize", "--internal-only", *arguments)


def unmount(point: Path) -> None:
    try:
        run("umount", "--no-mtab", "--no-canonicalize", "--internal-only", str(point))
    except ProgramFailed as error:
        if "is busy" in error.stderr:
            raise WrongState(f"{str(point)!r} is busy, so it stays mounted") from None
        raise
