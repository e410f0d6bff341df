"""Whether a disk is blank, why it is not, and the UUID that its label gets. No disk is read here."""

import hashlib
import re
import secrets
import string
from collections.abc import Collection
from dataclasses import dataclass

from csi_driver.host.contents import END_BYTES, Contents
from csi_driver.host.devices import Device, Holder

_LVM_LABEL = "LVM2_member"
_UUID_PARTS = (6, 4, 4, 4, 4, 4, 6)
_UNNAMED_PARTITION = (
    "it is a partition, and is taken only if a path with no wildcard names it, or a pattern under "
    "/dev/disk/by-partlabel"
)
_CHARACTERS = string.ascii_letters + string.digits


@dataclass(frozen=True)
class Match:
    """A device that a group's patterns match, and that is not in that group."""

    device: Device
    # The other groups whose patterns match it.
    rivals: tuple[str, ...] = ()
    # Another of the configuration's groups, which has it.
    member_of: str = ""
    # None if it was refused unread.
    contents: Contents | None = None
    # Whether one of those patterns may take a partition.
    is_named: bool = False

    @property
    def hangs(self) -> bool:
        return self.device.suspended or bool(self.contents and self.contents.hangs)

    @property
    def label(self) -> str:
        """The UUID in its LVM label, if that is its only signature."""
        signatures = self.contents.signatures if self.contents else ()
        return signatures[0][1] if [kind for kind, _ in signatures] == [_LVM_LABEL] else ""


def refusal_unread(match: Match) -> str | None:
    """What speaks against it whatever it holds."""
    device = match.device
    reasons = (
        (device.volume, f"it is, or rests on, the logical volume {device.volume}"),
        (match.member_of, f"it is a disk of group {match.member_of}"),
        (match.rivals, f"the patterns of group {' and '.join(match.rivals)} match it too"),
        (device.is_partition and not match.is_named, _UNNAMED_PARTITION),
        (device.has_partitions, "it has partitions"),
        (device.mounted, "it is mounted"),
        (device.holders, device.holders and _held_by(device.holders[0])),
        (device.other_paths, f"it is the same disk as {' and '.join(device.other_paths)}"),
        (device.claimed_by_multipath, "multipath has claimed it as a path"),
        (not device.size_bytes, "it has no medium, or its size is zero"),
        (device.read_only, "it is read-only"),
        (device.suspended, "it is suspended"),
        (device.awaits_udev, "udev has not handled it yet"),
    )
    return next((str(reason) for applies, reason in reasons if applies), None)


def names_partitions(pattern: str) -> bool:
    """`[*]` is how a name with a star in it is written."""
    return pattern.startswith("/dev/disk/by-partlabel/") or not re.search(
        r"[*?[]", re.sub(r"\[[*?[]]", "", pattern)
    )


def _held_by(holder: Holder) -> str:
    return {
        "multipath": f"it is a path of the multipath device {holder.name}",
        "md": f"it is a member of the array {holder.name}",
        "volume": "it holds active logical volumes",
        "other": f"the device {holder.name} is built on it",
    }[holder.kind]


def refusal(match: Match, own_labels: Collection[str]) -> str | None:
    """None if it is blank, or has nothing but one of the labels that the driver wrote to blank disks."""
    if reason := refusal_unread(match):
        return reason
    found = match.contents
    if found is None or found.hangs:
        return "it does not answer"
    if found.error:
        return f"it cannot be read: {found.error}"
    is_ours = bool(match.label) and match.label in own_labels
    if found.signatures and not is_ours:
        kinds = dict.fromkeys(kind for kind, _ in found.signatures)
        return f"it has a signature: {', '.join(kinds)}"
    # On a very small disk the last part overlaps the label, and such a disk is too small anyway.
    if not found.ends_with_zeros or not (found.starts_with_zeros or is_ours):
        end = "last" if found.starts_with_zeros or is_ours else "first"
        return f"it may hold data: its {end} {END_BYTES >> 20} MiB are not all zeros"
    return "it is in use: something writes to it, or has it open exclusively" if found.busy else None


def new_uuid() -> str:
    return "-".join("".join(secrets.choice(_CHARACTERS) for _ in range(count)) for count in _UUID_PARTS)


def uuid_for(purpose: str) -> str:
    """A new UUID whose last six characters are a digest of the others and the purpose. So a label that was
    written just before a crash is recognised with no record."""
    start = new_uuid()[: -_UUID_PARTS[-1]]
    return start + _digest(start, purpose)


def is_for(uuid: str, purpose: str) -> bool:
    start = uuid[: -_UUID_PARTS[-1]]
    return uuid == start + _digest(start, purpose)


def _digest(start: str, purpose: str) -> str:
    digest = hashlib.sha256(f"{start}/{purpose}".encode()).digest()
    return "".join(_CHARACTERS[byte % len(_CHARACTERS)] for byte in digest[: _UUID_PARTS[-1]])
