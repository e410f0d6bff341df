"""The group's tags that say what is to happen to a disk, and which have left. See docs/format.md."""

from collections.abc import Iterator, Set
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum

from csi_driver.lvm.model import LogicalVolume
from csi_driver.metadata.volume_tags import PREFIX, escaped, unescaped

# In place of the UUID of a disk that was taken out of the group by hand.
UNKNOWN_DISK = "unknown"
MAX_FORMER = 32
PACED = f"{PREFIX}paced"

_MAX_TEXT_CHARS = 720
_REBUILDING, _HALTED, _STUCK = (f"{PREFIX}{key}=" for key in ("rebuilding", "halted", "stuck"))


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

    def tags(self) -> set[str]:
        path = escaped(self.path)[:_MAX_TEXT_CHARS]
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
        return f"{PREFIX}former:{self.disk}={facts}:{escaped(self.path)[:_MAX_TEXT_CHARS]}"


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


def leaving(tags: Set[str]) -> dict[str, Order]:
    return {disk: order for disk, order in read(tags).items() if order.action is not Action.REJOIN}


def tags_about(tags: Set[str], disk: str) -> set[str]:
    """All that belong to this disk's order."""
    prefixes = tuple(f"{PREFIX}{kind}:{disk}=" for kind in ("order", "lose", "move", "inherit"))
    return {tag for tag in tags if tag.startswith(prefixes)}


def tags_to_end(tags: Set[str], disk: str) -> set[str]:
    """Those of this disk's order, and if it is the last, those that all orders share."""
    shared = () if leaving(tags).keys() - {disk} else (_REBUILDING, _HALTED, f"{PREFIX}reuse:")
    return tags_about(tags, disk) | {tag for tag in tags if tag.startswith((_STUCK, *shared))}


def inherited_tags(disk: str, disk_tags: Set[str]) -> set[str]:
    return {f"{PREFIX}inherit:{disk}={tag}" for tag in disk_tags}


def read_inherited(tags: Set[str], disk: str) -> frozenset[str]:
    return _values(tags, "inherit", disk)


def read_former(tags: Set[str]) -> dict[str, Former]:
    """By disk, the oldest first."""
    found = []
    for disk, value in _entries(tags, "former"):
        left, action, wiped, onto, path = (*value.split(":", 4), "", "", "", "")[:5]
        if left.isdecimal() and action in list(Action):
            found.append(Former(disk, int(left), Action(action), wiped == "wiped", onto, unescaped(path)))
    return {each.disk: each for each in sorted(found, key=lambda each: each.left)}


def rebuilding_tag(part: str) -> str:
    return f"{_REBUILDING}{part}"


def read_rebuilding(tags: Set[str]) -> list[str]:
    """The RAID parts that have been given a new leg, and have not yet been seen in sync."""
    return sorted(tag.removeprefix(_REBUILDING) for tag in tags if tag.startswith(_REBUILDING))


def halted_tag(part: str) -> str:
    return f"{_HALTED}{part}"


def read_halted(tags: Set[str]) -> set[str]:
    """The RAID parts that lost a disk while they were rebuilt, and that the kernel no longer starts."""
    return {tag.removeprefix(_HALTED) for tag in tags if tag.startswith(_HALTED)}


def stuck_tags(tags: Set[str]) -> set[str]:
    return {tag for tag in tags if tag.startswith(_STUCK)}


def stuck_tag(reason: str) -> str:
    return f"{_STUCK}{escaped(reason.replace(' ', '+'))[:_MAX_TEXT_CHARS]}"


def read_stuck(tags: Set[str]) -> str:
    """Why the work keeps failing, for a command that follows it from another process."""
    return "; ".join(
        unescaped(tag.removeprefix(_STUCK)).replace("+", " ") for tag in sorted(stuck_tags(tags))
    )
