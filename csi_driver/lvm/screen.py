"""The devices that the driver's LVM must not read, in the terms of LVM's filters and of its devices file.

They are those that show what tenants write, the disks of `namesakes`, and the disks that are `unwritable`.
"""

import contextlib
import os
import re
import string
from collections.abc import Iterator, Set
from dataclasses import dataclass

from csi_driver.host import files, tenants
from csi_driver.lvm import namesakes, unwritable

# For a /dev in which a decrypted device has no node under the kernel's name.
_DECRYPTED = "/headroom.crypt-"
_ODD_BYTE = re.compile(rb"[^/A-Za-z0-9_-]")
_ENTRY = re.compile(rb"^IDTYPE=\S+ IDNAME=(\S+) .*\bPVID=(\S+).*\n?", re.MULTILINE)


@dataclass(frozen=True)
class Screen:
    census: tenants.Census
    # The kernel's name for each disk that is hidden, by the UUID in its label.
    disks: dict[str, str]

    @classmethod
    def now(cls, scans_volumes: bool, with_namesakes: bool = False) -> "Screen":
        disks = {mark.uuid: mark.device for mark in unwritable.marks() if mark.hidden}
        return cls(tenants.census(scans_volumes), disks | ({} if with_namesakes else namesakes.disks()))

    def patterns(self, every_path: bool = False) -> str:
        """They only reject, so they let through nothing that the host's patterns keep out. A device passes a
        filter if any of its paths is accepted. So ahead of patterns that accept, `every_path` is needed."""
        hidden = {*self.census.theirs, *self.disks.values()}
        own = self.census.own - hidden
        found = [_DECRYPTED]
        for kind in tenants.STACKED:
            # All but the host's own, so that one which is set up while LVM starts is rejected too.
            numbers = {name.removeprefix(kind) for name in own if name.startswith(kind)}
            found.append(f"^/dev/{kind}({'|'.join(_numbers_but(numbers))})")
        others = (name for name in hidden if not re.fullmatch(r"(dm-|loop|md)\d+", name))
        found += (f"^/dev/{_literal(name.replace('!', '/'))}{_partition_of(name)}$" for name in others)
        if every_path:
            found += (f"^{_literal(path)}$" for path in tenants.paths_to(hidden))
        return ",".join(f'"r%{pattern}%"' for pattern in sorted(found))

    def devices_file(self, text: bytes) -> bytes:
        """Without the entries for those devices. LVM heeds no filter while it uses such a file."""
        labels = {uuid.replace("-", "").encode() for uuid in self.disks}
        names = {os.fsencode(each) for name in self.census.theirs for each in _ids_of(name)}
        return _ENTRY.sub(lambda entry: b"" if entry[1] in names or entry[2] in labels else entry[0], text)


def _numbers_but(numbers: Set[str], start: str = "") -> Iterator[str]:
    """Patterns for every other number that begins so, and its partitions. LVM's have no negation."""
    if start and start not in numbers:
        yield from (f"{start}$", f"{start}p")
    onward = {each[len(start)] for each in numbers if each.startswith(start) and each != start}
    if rest := "".join(digit for digit in string.digits if digit not in onward):
        yield f"{start}[{rest}]"
    for digit in sorted(onward):
        yield from _numbers_but(numbers, start + digit)


def _partition_of(name: str) -> str:
    return "(p[0-9]+)?" if name[-1].isdigit() else "[0-9]*"


def _literal(path: str) -> str:
    """Tenants choose the labels that udev makes links of, so no odd byte is copied."""
    return _ODD_BYTE.sub(b"[^/A-Za-z0-9]", os.fsencode(path)).decode()


def _ids_of(name: str) -> Iterator[str]:
    """What a devices file may call it."""
    yield f"/dev/{name}"
    for file, prefix in (
        ("loop/backing_file", ""),
        ("dm/uuid", ""),
        ("dm/name", "/dev/mapper/"),
        ("md/uuid", ""),
    ):
        with contextlib.suppress(OSError):
            yield prefix + files.attribute(f"/sys/block/{name}/{file}").replace(" ", "_")
