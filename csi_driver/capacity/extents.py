"""Runs of extents, and a class's view of its disks."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class Run(NamedTuple):
    """Extents that follow each other on one disk."""

    disk: str
    start: int
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length


Leg = tuple[Run, ...]


@dataclass(frozen=True)
class Held:
    """What one volume holds. A leg lists its metadata first, then its data in order."""

    size_bytes: int
    legs: tuple[Leg, ...]

    @property
    def runs(self) -> list[Run]:
        return [run for leg in self.legs for run in leg]


@dataclass(frozen=True)
class Pool:
    """The disks that a thick class may use. Extents that appear in no field here are foreign."""

    extent_bytes: int
    disks: tuple[str, ...]
    free: tuple[Run, ...]
    volumes: tuple[Held, ...] = ()
    # Held by the volumes of other classes.
    neighbours: tuple[Run, ...] = ()
    # Lent to running copies.
    lent: tuple[Run, ...] = ()


def per_disk(runs: Iterable[Run]) -> Counter[str]:
    extents: Counter[str] = Counter()
    for run in runs:
        extents[run.disk] += run.length
    return extents


def merged(runs: Iterable[Run]) -> tuple[Run, ...]:
    """The same extents, sorted, in as few runs as possible."""
    result: list[Run] = []
    for run in sorted(runs):
        if result and (result[-1].disk, result[-1].end) == (run.disk, run.start):
            result[-1] = result[-1]._replace(length=result[-1].length + run.length)
        else:
            result.append(run)
    return tuple(result)
