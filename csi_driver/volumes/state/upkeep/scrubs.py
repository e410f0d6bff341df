"""The tags that ask for a scrub, and keep its result. They are on the RAID volume, or on its thin pool."""

from collections.abc import Set
from typing import NamedTuple

from csi_driver.volumes.state.records import PREFIX

CHECK, REPAIR = "check", "repair"
_ASKED, _RESULT = f"{PREFIX}scrub=", f"{PREFIX}scrubbed="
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
