"""A group's tags as one value. docs/format.md describes how they are spelled."""

import re
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import starmap

from csi_driver.capacity import Run, merged, without
from csi_driver.capacity.sharing import Sharing
from csi_driver.lvm import VolumeGroup
from csi_driver.metadata import orders
from csi_driver.metadata.orders import Action, Former, Order
from csi_driver.metadata.volume_tags import FORMAT, PREFIX, escaped, unescaped

_RUN = re.compile(rf"{re.escape(PREFIX)}(\w+):([^:]+):([1-9][0-9]*|0):([1-9][0-9]*)=(.+)")
# What the tags have in common that are replaced together.
_ENTRY = re.compile(
    re.escape(PREFIX)
    + r"(?:(?:order|lose|move|inherit)(:[^=]*=)|(sharing=[^:]*:[^:]*:|stuck=|owner=|\w+:[^=]*=))"
)
# No class has this name, so its extents are zeroed whatever any class's `wipe` says.
NO_CLASS = "-"
_PACED = f"{PREFIX}paced"


@dataclass(frozen=True, kw_only=True)
class GroupTags:
    """Change it with `replace`, and hand it to the writer. Disks are given by their UUIDs."""

    # The tags that it was read from, with those that this version does not know.
    stored: frozenset[str]
    # By class, its leg assignment.
    sharing: Mapping[str, Sharing]
    # The extents that were set aside for LVM's spare, with the pool that it was made for.
    spare: Mapping[Run, str]
    # The extents that are yet to be wiped, with the class that had them.
    unwiped: Mapping[Run, str]
    # Whether the driver has set the rates of the arrays.
    paced: bool
    orders: Mapping[str, Order]
    # The own tags of the disks that were forgotten, for those that replace them later.
    inherited: Mapping[str, frozenset[str]]
    # The oldest first.
    former: Mapping[str, Former]
    # The RAID parts that have been given a new leg, and have not yet been seen in sync.
    rebuilding: frozenset[str]
    # Those that lost a disk meanwhile, and that the kernel no longer starts.
    halted: frozenset[str]
    # What lost legs had on the other disks, and are to be rebuilt on. Each leg is named `PART/NUMBER`.
    reuse: Mapping[Run, str]
    # Why the work on the disks keeps failing, for a command that follows it from another process.
    stuck: str
    # The topology value of the one node that may serve the group.
    owner: str

    @cached_property
    def leaving(self) -> dict[str, Order]:
        return {disk: order for disk, order in self.orders.items() if order.action is not Action.REJOIN}

    def with_orders(self, *given: Order) -> "GroupTags":
        new = {order.disk: order for order in given}
        inherited = {disk: tags for disk, tags in self.inherited.items() if disk not in new}
        return replace(self, orders={**self.orders, **new}, inherited=inherited)

    def without_order(self, disk: str) -> "GroupTags":
        return replace(self, orders={each: order for each, order in self.orders.items() if each != disk})

    def with_order_ended(self, disk: str) -> "GroupTags":
        """The last order takes along what all of them share."""
        tags = replace(self.without_order(disk), stuck="")
        return tags if tags.leaving else replace(tags, rebuilding=frozenset(), halted=frozenset(), reuse={})

    def with_former(self, former: Former) -> "GroupTags":
        others = [each for each in self.former.values() if each.disk != former.disk]
        return replace(self, former={each.disk: each for each in (*others, former)[-orders.MAX_FORMER :]})

    def with_unwiped(self, runs: Iterable[Run], class_name: str = NO_CLASS) -> "GroupTags":
        unlisted = without(merged(runs), self.unwiped)
        return replace(self, unwiped={**self.unwiped, **dict.fromkeys(unlisted, class_name)})

    def to_store(self) -> frozenset[str]:
        """Only the entries that have changed are spelled anew, so what was not understood stays."""
        old, new = parse(self.stored)._spelled(), self._spelled()
        changed = set(map(_entry_of, old ^ new))
        kept = (tag for tag in self.stored if _entry_of(tag) not in changed)
        return frozenset((*kept, *(tag for tag in new if _entry_of(tag) in changed)))

    def _spelled(self) -> set[str]:
        return {
            *starmap(sharing_tag, self.sharing.items()),
            *starmap(spare_tag, self.spare.items()),
            *starmap(unwiped_tag, self.unwiped.items()),
            *([_PACED] if self.paced else ()),
            *(tag for order in self.orders.values() for tag in order.tags()),
            *(tag for each in self.inherited.items() for tag in orders.inherited_tags(*each)),
            *(each.tag for each in self.former.values()),
            *(f"{PREFIX}rebuilding={part}" for part in self.rebuilding),
            *(f"{PREFIX}halted={part}" for part in self.halted),
            *(_run_tag("reuse", *each) for each in self.reuse.items()),
            *([stuck_tag(self.stuck)] if self.stuck else ()),
            *([owner_tag(self.owner)] if self.owner else ()),
        }


def of(vg: VolumeGroup) -> GroupTags:
    return parse(vg.tags)


@lru_cache(maxsize=64)
def parse(tags: frozenset[str]) -> GroupTags:
    def values(key: str) -> list[str]:
        return sorted(tag.partition("=")[2] for tag in tags if tag.startswith(f"{PREFIX}{key}="))

    given = orders.read(tags)
    classes = {value.split(":")[1] for value in values("sharing") if ":" in value}
    return GroupTags(
        stored=tags,
        sharing={name: sharing for name in classes if (sharing := read_sharing(name, tags))},
        spare=_read_runs("spare", tags),
        unwiped=read_unwiped(tags),
        paced=_PACED in tags,
        orders=given,
        inherited={disk: each for disk, each in orders.read_inherited(tags).items() if disk not in given},
        former=orders.read_former(tags),
        rebuilding=frozenset(values("rebuilding")),
        halted=frozenset(values("halted")),
        reuse=_read_runs("reuse", tags),
        stuck="; ".join(unescaped(value).replace("+", " ") for value in values("stuck")),
        owner=" and ".join(values("owner")),
    )


def _entry_of(tag: str) -> str:
    entry = _ENTRY.match(tag)
    return entry[1] or entry[2] if entry else tag


def _run_tag(key: str, run: Run, value: str) -> str:
    return f"{PREFIX}{key}:{run.disk}:{run.start}:{run.length}={value}"


def _read_runs(key: str, tags: Set[str]) -> dict[Run, str]:
    found = (_RUN.fullmatch(tag) for tag in tags if tag.startswith(f"{PREFIX}{key}:"))
    return {Run(each[2], int(each[3]), int(each[4])): each[5] for each in found if each}


unwiped_tag, read_unwiped = partial(_run_tag, "unwiped"), partial(_read_runs, "unwiped")
spare_tag = partial(_run_tag, "spare")


def owner_tag(node_label: str) -> str:
    return f"{PREFIX}owner={node_label}"


def stuck_tag(reason: str) -> str:
    return f"{PREFIX}stuck={escaped(reason.replace(' ', '+'))[: orders.MAX_TEXT_CHARS]}"


def sharing_tags(class_name: str, tags: Set[str]) -> set[str]:
    return {tag for tag in tags if tag.startswith(_sharing_prefix(class_name))}


def sharing_tag(class_name: str, sharing: Sharing) -> str:
    shares = "/".join("+".join(sorted(share)) for share in sharing.shares)
    return f"{_sharing_prefix(class_name)}{sharing.basis}:{shares}"


def read_sharing(class_name: str, tags: Set[str]) -> Sharing | None:
    """None if there is no sound record. The volumes themselves then show which disk serves which leg."""
    found = sharing_tags(class_name, tags)
    if len(found) != 1:
        return None
    basis, _, text = found.pop().removeprefix(_sharing_prefix(class_name)).partition(":")
    shares = tuple(frozenset(share.split("+")) - {""} for share in text.split("/"))
    disjoint = sum(map(len, shares)) == len(frozenset().union(*shares))
    return Sharing(shares, basis) if disjoint else None


def _sharing_prefix(class_name: str) -> str:
    return f"{PREFIX}sharing={FORMAT}:{class_name}:"
