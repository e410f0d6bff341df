"""The tags that ask for a scrub, and keep its result. They are on the RAID volume, or on its thin pool."""

from collections.abc import Set
from typing import NamedTuple

from csi_driver.lvm import LogicalVolume
from csi_driver.metadata.volume_tags import PREFIX

CHECK, REPAIR = "check", "repair"
_ASKED, _RESULT = f"{PREFIX}scrub=", f"{PREFIX}scrubbed="
_AGREED = f"{PREFIX}agreed="
ASKING = frozenset(f"{_ASKED}{action}" for action in (CHECK, REPAIR))


class Scrub(NamedTuple):
    # CHECK, REPAIR, or nothing.
    asked: str = ""
    # When the last one ended, in seconds since 1970. Zero if none has.
    ended: int = 0
    # The sectors of 512 bytes in which it found the legs to differ.
    mismatches: int = 0

    def tags(self) -> set[str]:
        asked = {f"{_ASKED}{self.asked}"} if self.asked else set()
        return asked | ({f"{_RESULT}{self.ended}:{self.mismatches}"} if self.ended else set())


def tags_in(tags: Set[str]) -> set[str]:
    return {tag for tag in tags if tag.startswith((_ASKED, _RESULT))}


def read(tags: Set[str]) -> Scrub:
    found = Scrub()
    for tag in sorted(tags_in(tags)):
        value = tag.partition("=")[2]
        ended, _, mismatches = value.partition(":")
        if tag.startswith(_ASKED) and value in (CHECK, REPAIR):
            found = found._replace(asked=value)
        elif ended.isdecimal() and mismatches.isdecimal():
            found = found._replace(ended=int(ended), mismatches=int(mismatches))
    return found


def agreed_tag(size_bytes: int) -> str:
    return f"{_AGREED}{size_bytes}"


def agreed_tags(tags: Set[str]) -> set[str]:
    return {tag for tag in tags if tag.startswith(_AGREED)}


def has_parity(lv: LogicalVolume) -> bool:
    return any(part.has_parity for part in lv.parts)


def agreed_bytes(lv: LogicalVolume) -> int:
    """The size up to which the kernel's word on the legs can be taken.

    If an array is suspended during the sync that follows a growth, the kernel skips the rest and calls it
    done. LVM always suspends a pool then. So parity that nobody has vouched for does not count."""
    sizes = (tag.removeprefix(_AGREED) for tag in agreed_tags(lv.tags))
    return min(
        (int(size) for size in sizes if size.isdecimal()), default=0 if has_parity(lv) else lv.size_bytes
    )


def is_unconfirmed(lv: LogicalVolume) -> bool:
    return any(part.is_raid for part in lv.parts) and agreed_bytes(lv) < lv.size_bytes
