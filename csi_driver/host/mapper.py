"""What the kernel says of device-mapper devices, and the few that are made without LVM."""

import errno
import fcntl
import functools
import os
import select
import stat
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from csi_driver.errors import Unavailable
from csi_driver.host import files, udev
from csi_driver.host.programs import run_hot, within_deadline
from csi_driver.waiting import poll

DETOUR_PREFIX = "headroom.move-"
_UDEV_SECONDS = 1.0
# A line of a table: its sectors, its kind and its parameters.
Target = tuple[int, str, str]

# From linux/dm-ioctl.h.
_REQUEST = struct.Struct("=3I3IiI8xQ128s129s7x")
_TARGET = struct.Struct("=QQ4xI16s")
_LIST_DEVICES = 0xC138FD02
_RESUME = 0xC138FD06
_DEVICE_STATUS = 0xC138FD07
_TABLE_LOAD = 0xC138FD09
_TABLE_CLEAR = 0xC138FD0A
_TABLE_DEPS = 0xC138FD0B
_TABLE_STATUS = 0xC138FD0C
_LIST_VERSIONS = 0xC138FD0D
_TARGET_MESSAGE = 0xC138FD0E
_ARM_POLL = 0xC138FD10
_VERSION = struct.Struct("=I12x")
_LISTED = struct.Struct("=QI")
_READ_ONLY = 1
_SUSPENDED = 1 << 1
_AS_TABLE = 1 << 4
_HAS_TABLE = 1 << 5
_REPLY_IS_CUT = 1 << 8
_NO_FREEZE = 1 << 10
_NO_FLUSH = 1 << 11
# The kernel wipes its copy of the request, since a table may hold a key.
_SECRET = 1 << 15
_REPLY_BYTES = 4096


@dataclass(frozen=True)
class Mapping:
    number: int
    name: str
    uuid: str
    size_bytes: int

    @property
    def path(self) -> Path:
        """The kernel's own node, which lasts exactly as long as the device. udev and LVM replace the ones
        in /dev/mapper when they like."""
        return Path(f"/dev/dm-{os.minor(self.number)}")


def by_number(number: int) -> Mapping | None:
    sysfs = f"/sys/dev/block/{os.major(number)}:{os.minor(number)}"
    try:
        name, uuid, sectors = (files.attribute(f"{sysfs}/{file}") for file in ("dm/name", "dm/uuid", "size"))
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
    number = number_of(name)
    return by_number(number) if number else None


def number_of(name: str) -> int | None:
    reply = _ask(_DEVICE_STATUS, name)
    return _REQUEST.unpack_from(reply)[8] if reply else None


def numbers_named(ending: str) -> set[int]:
    """The devices whose names end so."""
    wanted = ending.encode()
    return {number for number, name in _listed() if name.endswith(wanted)}


def numbers() -> dict[str, int]:
    """Those of all devices, by name."""
    return {name.decode(errors="replace"): number for number, name in _listed()}


def names_beginning(start: str) -> list[str]:
    wanted = start.encode()
    return [name.decode() for _, name in _listed() if name.startswith(wanted)]


def _listed() -> Iterator[tuple[int, bytearray]]:
    reply = _ask_at_length(_LIST_DEVICES, "")
    at = _REQUEST.unpack_from(reply)[4] if reply else 0
    while reply:
        number, step = _LISTED.unpack_from(reply, at)
        name = at + _LISTED.size
        if number:
            yield number, reply[name : reply.index(0, name)]
        if not number or not step:
            break
        at += step


def block_device_inodes() -> set[int]:
    """One for each block device. Unlike a device's name or number, it is not used again."""
    with os.scandir("/sys/block") as entries:
        return {entry.inode() for entry in entries}


def with_node(device: Mapping) -> Mapping:
    """The device, once its path is known to lead to it."""
    if not device.path.exists():
        os.mknod(device.path, stat.S_IFBLK | 0o600, device.number)
    if by_path(device.path) != device:
        raise Unavailable(f"{device.path} does not lead to {device.name}; /dev must be the host's own")
    return device


def is_live(name: str) -> bool:
    """Whether the device exists and has a table. A program that was killed can leave one without."""
    return bool(_flags(name) & _HAS_TABLE)


def is_suspended(name: str) -> bool:
    return bool(_flags(name) & _SUSPENDED)


def _flags(name: str) -> int:
    reply = _ask(_DEVICE_STATUS, name)
    return _REQUEST.unpack_from(reply)[7] if reply else 0


def numbers_under(name: str, uuid_prefix: str) -> set[int]:
    """The devices on which this one rests, looking through a detour and those whose UUID begins so."""
    found: set[int] = set()
    prefixes = uuid_prefix.encode(), f"LVM-{DETOUR_PREFIX}".encode()
    replies = [_ask(_TABLE_DEPS, name)]
    while replies:
        for number in set(_dependencies(replies.pop())) - found:
            reply = _ask(_TABLE_DEPS, "", number)
            if reply and _REQUEST.unpack_from(reply)[10].startswith(prefixes):
                replies.append(reply)
            else:
                found.add(number)
    return found


def _dependencies(reply: bytearray | None) -> tuple[int, ...]:
    if not reply or not _REQUEST.unpack_from(reply)[7] & _HAS_TABLE:
        return ()
    start = _REQUEST.unpack_from(reply)[4]
    (count,) = struct.unpack_from("=I", reply, start)
    return struct.unpack_from(f"={count}Q", reply, start + 8)


def open_count(name: str) -> int | None:
    """None if there is no such device."""
    reply = _ask(_DEVICE_STATUS, name)
    return _REQUEST.unpack_from(reply)[6] if reply else None


def stays_open(name: str) -> bool:
    """Whether it has a user. udev may open a device for a moment after each change to it."""
    return not poll(lambda: not open_count(name), _UDEV_SECONDS, pause=0.05)


def target_status(name: str, kind: str) -> str | None:
    """What `dmsetup status --noflush` prints after the kind. None unless the device has one such target."""
    reply = _ask(_TABLE_STATUS, name)
    start, targets = _REQUEST.unpack_from(reply)[4:6] if reply else (0, 0)
    if not reply or targets != 1 or _TARGET.unpack_from(reply, start)[3].rstrip(b"\0") != kind.encode():
        return None
    return reply[start + _TARGET.size :].partition(b"\0")[0].decode()


def table(name: str) -> list[Target]:
    """The one that is in use. Empty if there is none."""
    reply = _ask_at_length(_TABLE_STATUS, name, _AS_TABLE | _SECRET)
    found: list[Target] = []
    first, count = _REQUEST.unpack_from(reply)[4:6] if reply else (0, 0)
    at = first
    while reply and len(found) < count:
        _, sectors, following, kind = _TARGET.unpack_from(reply, at)
        parameters = reply[at + _TARGET.size : reply.index(0, at + _TARGET.size)]
        found.append((sectors, kind.rstrip(b"\0").decode(), parameters.decode()))
        at = first + following
    return found


def swap_table(name: str, lines: list[Target]) -> None:
    """I/O waits for a moment, and no filesystem is frozen. One call suspends and resumes, so a kill cannot
    leave the device suspended. And unlike dmsetup's, its event leaves LVM's flags for udev as they are."""
    _send_table(name, lines, _flags(name) & _READ_ONLY, (_TABLE_LOAD, _RESUME))


def _send_table(name: str, lines: list[Target], mode: int, requests: tuple[int, ...]) -> None:
    data, start = b"", 0
    for sectors, kind, parameters in lines:
        text = parameters.encode().ljust(len(parameters) // 8 * 8 + 8, b"\0")
        data += _TARGET.pack(start, sectors, _TARGET.size + len(text), kind.encode()) + text
        start += sectors

    def send() -> None:
        for request in requests:
            flags, more = (mode | _SECRET, data) if request == _TABLE_LOAD else (_NO_FREEZE, b"")
            header = (4, 0, 0, _REQUEST.size + len(more), _REQUEST.size, len(lines), 0, flags | _NO_FLUSH, 0)
            fcntl.ioctl(_control(), request, bytearray(_REQUEST.pack(*header, name.encode(), b"") + more))

    try:
        within_deadline(send, f"a disk under {name} does not answer")
    except OSError as error:
        raise Unavailable(f"the kernel refused a new table for {name}: {error.strerror}") from error


def message(name: str, text: str) -> None:
    """To the device's first target."""
    more = struct.pack("=Q", 0) + text.encode() + b"\0"
    header = (4, 0, 0, _REQUEST.size + len(more), _REQUEST.size, 0, 0, 0, 0)
    request = bytearray(_REQUEST.pack(*header, name.encode(), b"") + more)
    late = f"a disk under {name} does not answer"
    within_deadline(lambda: fcntl.ioctl(_control(), _TARGET_MESSAGE, request), late)


def targets() -> set[str]:
    """The kinds of target that the kernel has loaded."""
    reply, names = _ask(_LIST_VERSIONS, ""), set()
    at = _REQUEST.unpack_from(reply)[4] if reply else 0
    while reply:
        names.add(reply[at + _VERSION.size :].partition(b"\0")[0].decode())
        (step,) = _VERSION.unpack_from(reply, at)
        if not step:
            break
        at += step
    return names


def _ask_at_length(request: int, name: str, flags: int = 0) -> bytearray | None:
    reply_bytes = 64 * _REPLY_BYTES
    while True:
        reply = _ask(request, name, 0, reply_bytes, flags)
        if not reply or not _REQUEST.unpack_from(reply)[7] & _REPLY_IS_CUT:
            return reply
        reply_bytes *= 4


def _ask(
    request: int, name: str, number: int = 0, reply_bytes: int = _REPLY_BYTES, flags: int = 0
) -> bytearray | None:
    """Without a program, as GetCapacity asks. The node is missing until LVM has used device-mapper."""
    buffer = bytearray(reply_bytes)
    header = (4, 0, 0, len(buffer), _REQUEST.size, 0, 0, flags | _NO_FLUSH, number)
    _REQUEST.pack_into(buffer, 0, *header, name.encode(), b"")
    try:
        fcntl.ioctl(_control(), request, buffer)
    except OSError as error:
        if error.errno in (errno.ENXIO, errno.ENOENT, errno.ENODEV):
            return None
        raise
    return buffer


@functools.cache
def _control() -> int:
    return os.open("/dev/mapper/control", os.O_RDONLY)


@contextmanager
def events() -> Iterator[Callable[[float], bool]]:
    """A function that waits, for so many seconds at most, until any device has had an event since now."""
    with ExitStack() as stack:
        watched = select.poll()
        with suppress(OSError):  # There is no device-mapper yet.
            control = stack.enter_context(Path("/dev/mapper/control").open("rb", buffering=0))
            header = (4, 0, 0, _REQUEST.size, _REQUEST.size, 0, 0, 0, 0)
            fcntl.ioctl(control, _ARM_POLL, bytearray(_REQUEST.pack(*header, b"", b"")))
            watched.register(control, select.POLLIN)
        yield lambda seconds: bool(watched.poll(max(0, seconds) * 1000))


def ensure_read_only_view(device: Mapping, name: str) -> Mapping:
    """A device of the same contents and size that refuses writes. A read-only mount of a node does not."""
    table = f"0 {device.size_bytes // 512} linear {os.major(device.number)}:{os.minor(device.number)} 0"
    view = by_name(name)
    if view is None:
        # By this UUID LVM takes it for a logical volume, and does not scan it for a tenant's own groups.
        _dmsetup("create", name, "--uuid", f"LVM-{name}", "--readonly", "--table", table)
    elif view.size_bytes != device.size_bytes:
        _dmsetup("reload", name, "--readonly", "--table", table)
        _dmsetup("resume", name)
    if (view := by_name(name)) is None:
        raise Unavailable(f"the device {name} was removed as soon as it was made")
    return with_node(view)


def create(name: str, uuid: str, line: str) -> None:
    """A device whose table has this one line."""
    _dmsetup("create", name, "--uuid", uuid, "--table", line)


def create_like(model: str, name: str, uuid: str) -> None:
    """A device with the table of another. No program is given that, as it may hold a key."""
    _dmsetup("create", name, "--uuid", uuid, "--notable")
    _send_table(name, table(model), _flags(model) & _READ_ONLY, (_TABLE_LOAD,))
    _dmsetup("resume", name)


def sectors_read(name: str) -> int | None:
    """Since the device was made. None if it is not there, or keeps no count."""
    device = by_name(name)
    if device is None:
        return None
    entry = files.sysfs_entry(device.number)
    counts = (entry / "queue/iostats").read_text().strip() != "0"
    return int((entry / "stat").read_text().split()[2]) if counts else None


def suspend(name: str, freeze: bool) -> None:
    """Hold up the device's I/O. With `freeze`, first write out and freeze its filesystem."""
    _dmsetup("suspend", *["--nolockfs"] * (not freeze), name)


def resume(name: str) -> None:
    """With the table that it had. No program is started, as that could fail and leave users waiting."""
    if is_suspended(name):
        _ask(_TABLE_CLEAR, name)
        _ask(_RESUME, name)


def rename(name: str, new_name: str) -> None:
    _dmsetup("rename", name, new_name)


def remove(name: str) -> None:
    _dmsetup("remove", "--retry", name)


def snapshot_fill(device: Mapping) -> float | None:
    """How full a classic snapshot is, from 0 to 1. None once it has overflowed or failed."""
    used, slash, size = _dmsetup("status", device.name).split()[3].partition("/")
    return int(used) / int(size) if slash else None


def _dmsetup(*arguments: str) -> str:
    """It never waits for udev, and makes a node in /dev/mapper only where there is no udev to do so."""
    environment = {"DM_DISABLE_UDEV": None} if udev.is_running() else {}
    return run_hot("dmsetup", *arguments, "--noudevsync", environment=environment)
