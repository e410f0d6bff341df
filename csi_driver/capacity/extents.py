"""Runs of extents, and a class's view of its disks."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from csi_driver.capacity.budgets import Budget


class Run(NamedTuple):
    """Extents that follow each other on one disk."""

    disk: str
    start: int
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length


Leg = tuple[Run, ...]
# The disks of each leg of a volume.
Shape = tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class Held:
    """What one volume holds. A leg lists its metadata first, then its data in order."""

    size_bytes: int
    legs: tuple[Leg, ...]

    @cached_property
    def runs(self) -> list[Run]:
        return [run for leg in self.legs for run in leg]

    @cached_property
    def shape(self) -> Shape:
        return tuple(tuple(sorted({run.disk for run in leg})) for leg in self.legs)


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
    # In a group with shares. The class is then worked out as if these were the sizes of its disks.
    budget: Budget | None = None
    # For each of `volumes`, the part of its size that is a header of encryption. Empty if none has one.
    headers: tuple[int, ...] = ()

    @property
    def granted(self) -> list[int]:
        """The sizes that the volumes' users have."""
        sizes = [volume.size_bytes for volume in self.volumes]
        if not self.headers:
            return sizes
        return [size - header for size, header in zip(sizes, self.headers, strict=True)]

    @cached_property
    def offered(self) -> tuple[Run, ...]:
        """What the class may take. A budget is not a region, so its runs stand for any free extents."""
        if self.budget is None:
            return self.free
        return tuple(Run(disk, 0, self.budget.left[disk]) for disk in self.disks if self.budget.left[disk])

    @cached_property
    def not_foreign(self) -> Counter[str]:
        if self.budget:
            return self.budget.extents
        own = [run for volume in self.volumes for run in volume.runs]
        return per_disk([*self.free, *self.neighbours, *self.lent, *own])

    @cached_property
    def by_shape(self) -> dict[Shape, list[Held]]:
        """A thousand volumes have only a few shapes."""
        shapes: dict[Shape, list[Held]] = {}
        for volume in self.volumes:
            shapes.setdefault(volume.shape, []).append(volume)
        return shapes


def per_disk(runs: Iterable[Run]) -> Counter[str]:
    extents: dict[str, int] = {}
    for disk, _, length in runs:
        extents[disk] = extents.get(disk, 0) + length
    return Counter(extents)


def merged(runs: Iterable[Run]) -> tuple[Run, ...]:
    """The same extents, sorted, in as few runs as possible."""
    result: list[Run] = []
    for run in sorted(runs):
        if result and (result[-1].disk, result[-1].end) == (run.disk, run.start):
            result[-1] = result[-1]._replace(length=result[-1].length + run.length)
        else:
            result.append(run)
    return tuple(result)


class Index:
    """Runs, which may overlap, sorted so that many others can be looked up in them."""

    def __init__(self, runs: Iterable[Run]) -> None:
        self._runs: list[Run] = []
        for run in sorted(runs):
            last = self._runs[-1] if self._runs else None
            if last and last.disk == run.disk and last.end >= run.start:
                self._runs[-1] = last._replace(length=max(last.end, run.end) - last.start)
            elif run.length:
                self._runs.append(run)

    def outside(self, runs: Iterable[Run]) -> tuple[Run, ...]:
        """Their extents that are in none of these."""
        result: list[Run] = []
        for disk, start, length in runs:
            end, at = start + length, bisect_left(self._runs, (disk, start + 1)) - 1
            for hole in map(self._runs.__getitem__, range(max(at, 0), len(self._runs))):
                if (hole.disk, hole.start) >= (disk, end):
                    break
                if hole.disk == disk and hole.end > start:
                    result += [Run(disk, start, hole.start - start)] * (hole.start > start)
                    start = hole.end
            result += [Run(disk, start, end - start)] * (end > start)
        return tuple(result)


def without(runs: Iterable[Run], holes: Iterable[Run]) -> tuple[Run, ...]:
    """The extents of `runs` that are in no hole."""
    return Index(holes).outside(runs)


def within(runs: Iterable[Run], others: Iterable[Run]) -> tuple[Run, ...]:
    """The extents of `runs` that are in `others` too."""
    listed = list(runs)
    return without(listed, without(listed, others))


def section(runs: Iterable[Run], start: int, end: int) -> tuple[Run, ...]:
    """A slice of the runs, as if they were one list of extents."""
    result = []
    for run in runs:
        first, last = max(start, 0), min(end, run.length)
        if first < last:
            result.append(Run(run.disk, run.start + first, last - first))
        start, end = start - run.length, end - run.length
    return tuple(result)
