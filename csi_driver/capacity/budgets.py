"""Dividing a group's disks among classes by their shares. All counts are of extents."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from csi_driver.units import Percent


class Share(NamedTuple):
    part: Percent
    disks: Collection[str]
    # What the class has on each disk now.
    held: Counter[str]


@dataclass(frozen=True)
class Budget:
    """For each disk."""

    # The whole of the disk, but for foreign volumes.
    whole: Counter[str]
    # The class's part of that. It does not change with any class's volumes.
    extents: Counter[str]
    # What it may take now. These extents are free, and promised to no other budget.
    left: Counter[str]
    # The disks whose shares add up to more than all. A class that has one gets nothing.
    overdrawn: frozenset[str] = frozenset()
    # What the class holds beyond its part, on all disks together.
    excess: int = 0

    def __hash__(self) -> int:
        return hash((self.extents.total(), self.left.total()))


class Division(NamedTuple):
    by_class: dict[str, Budget]
    # What the classes with no share compete for.
    rest: Budget


def divide(free: Counter[str], held: Counter[str], shares: Mapping[str, Share]) -> Division:
    """`held` has all that is not free and not foreign, with what the classes in `shares` hold."""
    whole = free + held
    overdrawn = frozenset(
        disk
        for disk in whole
        if sum(share.part.percent for share in shares.values() if disk in share.disks) > 100
    )
    unpromised, rest, held_by_rest = free.copy(), whole.copy(), held.copy()
    by_class = {}
    # Where someone holds more than their budget, fewer extents are free than the others have left. Giving
    # them out in a fixed order means that what one class takes still lowers no other's figure.
    for name, share in sorted(shares.items()):
        extents = Counter({disk: share.part.of(whole[disk]) for disk in share.disks})
        rest -= extents
        held_by_rest -= Counter({disk: share.held[disk] for disk in share.disks})
        if mine := overdrawn.intersection(share.disks):
            by_class[name] = Budget(whole, Counter(), Counter(), mine)
        else:
            by_class[name] = Budget(
                whole, extents, (extents - share.held) & unpromised, excess=(share.held - extents).total()
            )
            unpromised -= by_class[name].left
    left, excess = (rest - held_by_rest) & unpromised, (held_by_rest - rest).total()
    return Division(by_class, Budget(whole, rest, left, excess=excess))
