"""Orders for disks, and the disks that have left, with the group's tags that spell them."""

from collections.abc import Iterator, Set
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum

from csi_driver.lvm import LogicalVolume
from csi_driver.metadata.volume_tags import PREFIX, escaped, unescaped

# In place of the UUID of a disk that was taken out of the group by hand.
UNKNOWN_DISK = "unknown"
MAX_FORMER = 32

MAX_TEXT_CHARS = 720


class Action(StrEnum):
    REPLACE = "replace"
    DRAIN = "drain"
    FORGET = "forget"
    REJOIN = "rejoin"

    @property
    def participle(self) -> str:
        return {"replace": "replaced", "drain": "drained", "forget": "given up", "rejoin": "taken back"}[self]


@dataclass(frozen=True)
class Order:
    """Disks are given by their UUIDs. It stays until all is done, even once its disk has left the group."""

    disk: str
    action: Action
    # The new disk of a replacement.
    onto: str = ""
    # Where the disk was when the order was given.
    path: str = ""
    # The logical volumes that may be removed, and the foreign ones that may be moved. See `key_of`.
    lose: frozenset[str] = frozenset()
    move: frozenset[str] = frozenset()
    # The disk's own tags, which the new one gets.
    disk_tags: frozenset[str] = frozenset()

    @property
    def name(self) -> str:
        return self.path or self.disk

    def tags(self) -> set[str]:
        path = escaped(self.path)[:MAX_TEXT_CHARS]
        return {
            f"{PREFIX}order:{self.disk}={self.action}:{self.onto}:{path}",
            *(f"{PREFIX}lose:{self.disk}={key}" for key in self.lose),
            *(f"{PREFIX}move:{self.disk}={key}" for key in self.move),
            *inherited_tags(self.disk, self.disk_tags),
        }


@dataclass(frozen=True)
class Former:
    """A disk that has left the group."""

    disk: str
    # In seconds since 1970.
    left: int
    action: Action
    wiped: bool
    onto: str = ""
    path: str = ""

    @property
    def description(self) -> str:
        when = datetime.fromtimestamp(min(self.left, 1 << 37), UTC).strftime("%Y-%m-%d %H:%M UTC")
        holds = "was wiped where it held volumes" if self.wiped else "still holds old copies of volumes"
        return f"it was {self.action.participle} on {when}, and {holds}. Blank it to use it again"

    @property
    def tag(self) -> str:
        facts = f"{self.left}:{self.action}:{'wiped' if self.wiped else 'unwiped'}:{self.onto}"
        return f"{PREFIX}former:{self.disk}={facts}:{escaped(self.path)[:MAX_TEXT_CHARS]}"


def key_of(lv: LogicalVolume) -> str:
    """Its UUID without dashes. A name could pass to another volume while an order waits."""
    return lv.device_uuid[-32:]


def _entries(tags: Set[str], kind: str) -> Iterator[tuple[str, str]]:
    prefix = f"{PREFIX}{kind}:"
    return (tag.removeprefix(prefix).partition("=")[::2] for tag in sorted(tags) if tag.startswith(prefix))


def _values(tags: Set[str], kind: str, disk: str) -> frozenset[str]:
    return frozenset(value for each, value in _entries(tags, kind) if each == disk)


def read(tags: Set[str]) -> dict[str, Order]:
    """By disk. An order that this version does not know is left alone."""
    found = {}
    for disk, value in _entries(tags, "order"):
        action, onto, path = (*value.split(":", 2), "", "")[:3]
        if action in list(Action):
            more = (_values(tags, kind, disk) for kind in ("lose", "move", "inherit"))
            found[disk] = Order(disk, Action(action), onto, unescaped(path), *more)
    return found


def inherited_tags(disk: str, disk_tags: Set[str]) -> set[str]:
    return {f"{PREFIX}inherit:{disk}={tag}" for tag in disk_tags}


def read_inherited(tags: Set[str]) -> dict[str, frozenset[str]]:
    return {disk: _values(tags, "inherit", disk) for disk, _ in _entries(tags, "inherit")}


def read_former(tags: Set[str]) -> dict[str, Former]:
    """By disk, the oldest first."""
    found = []
    for disk, value in _entries(tags, "former"):
        left, action, wiped, onto, path = (*value.split(":", 4), "", "", "", "")[:5]
        if left.isdecimal() and action in list(Action):
            found.append(Former(disk, int(left), Action(action), wiped == "wiped", onto, unescaped(path)))
    return {each.disk: each for each in sorted(found, key=lambda each: each.left)}
