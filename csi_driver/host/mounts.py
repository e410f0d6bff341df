"""Mounting and unmounting."""

import errno
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from csi_driver.errors import InvalidRequest, ProgramFailed, WrongState
from csi_driver.host import mount_table, selinux
from csi_driver.host.mapper import Mapping
from csi_driver.host.mount_table import Mount
from csi_driver.host.programs import run, run_hot

# An unmount waits so long for background work to let go of the filesystem.
LET_GO_SECONDS = 10.0

# Options that belong to one mount and not to its filesystem.
_PER_MOUNT = frozenset(
    {"nosuid", "nodev", "noexec", "noatime", "nodiratime", "relatime", "strictatime", "nosymfollow"}
)
# Options that make mount(8) do something other than mount this device at this path.
_OPERATION = re.compile(
    r"r?bind|move|remount|nofail|(loop|offset|sizelimit|u?helper)(=.*)?|([xX]-mount|verity)\..*"
)
_OPTION = re.compile(r'(?:[^,"]|"[^"]*")+')
_INVALID = "wrong fs type, bad option, bad superblock"
_REFUSAL = re.compile(
    f"{_INVALID}|can't read superblock|Structure needs cleaning|Bad message"
    "|Input/output error|Stale file handle|No space left on device|No data available"
    # ext4 says this if the kernel lacks the format of its quotas.
    "|No such process"
)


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


class Refused(WrongState):
    """The kernel would not mount the filesystem."""


class Invalid(Refused):
    """The options may be the cause, or the filesystem. The kernel does not say which."""


def mount(device: Path, point: Path, fs_type: str, options: tuple[str, ...]) -> None:
    try:
        if selinux.applies_to(options):
            selinux.mount(device, point, fs_type, options)
        else:
            _run_mount("-t", fs_type, "-o", ",".join(options), str(device), str(point))
    except OSError as error:
        if error.errno == errno.EINVAL:
            raise Invalid(_INVALID) from None
        if cause := _REFUSAL.search(str(error)):
            raise Refused(cause[0]) from None
        raise
    except ProgramFailed as error:
        if cause := _REFUSAL.search(error.stderr):
            raise (Invalid if cause[0] == _INVALID else Refused)(cause[0]) from None
        raise


def bind(source: Mount | Path, point: Path, options: tuple[str, ...] = (), read_only: bool = False) -> None:
    # Any option makes mount(8) set all of them anew, so those of the source are given again.
    inherited = source.options if isinstance(source, Mount) else frozenset()
    wanted = sorted(_PER_MOUNT & {*inherited, *options} - {"relatime"}) + ["ro"] * read_only
    path = source.point if isinstance(source, Mount) else source
    _run_mount("-o", ",".join(["bind", *wanted]), str(path), str(point))


def _run_mount(*arguments: str) -> None:
    # Through the kernel's newer interface, mount(8) would quote a refused option, which may be a secret.
    environment = {"LIBMOUNT_FORCE_MOUNT2": "always"}
    run_hot("mount", "--no-mtab", "--no-canonicalize", "--internal-only", *arguments, environment=environment)


_turns = threading.Condition()
_unmounting: list[Path] = []
# The UUIDs of the devices that background work has open. None stands for any.
_kept: list[str | None] = []


@contextmanager
def kept_mounted(device: Mapping | None) -> Iterator[None]:
    """For a moment's background work on a mounted filesystem, which would make an unmount fail as busy.
    It begins only while no unmount runs, and an unmount of that device waits for it to end."""
    key = device.uuid if device else None
    with _turns:
        _turns.wait_for(lambda: not _unmounting)
        _kept.append(key)
    try:
        yield
    finally:
        with _turns:
            _kept.remove(key)
            _turns.notify_all()


@contextmanager
def _turn_to_unmount(point: Path) -> Iterator[None]:
    with _turns:
        _unmounting.append(point)
    try:
        if _kept and (mount := mount_table.at(point)) and mount.device:
            keys = {None, mount.device.uuid}
            with _turns:
                _turns.wait_for(lambda: keys.isdisjoint(_kept), LET_GO_SECONDS)
        yield
    finally:
        with _turns:
            _unmounting.remove(point)
            _turns.notify_all()


def unmount(point: Path) -> None:
    try:
        with _turn_to_unmount(point):
            run("umount", "--no-mtab", "--no-canonicalize", "--internal-only", str(point))
    except ProgramFailed as error:
        if "is busy" in error.stderr:
            raise WrongState(f"{str(point)!r} is busy, so it stays mounted") from None
        raise
