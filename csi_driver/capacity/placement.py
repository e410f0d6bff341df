"""Choosing extents: the fewest disks and segments, by best fit."""

from collections.abc import Sequence
from dataclasses import dataclass

from csi_driver.capacity.extents import Leg, Run, per_disk


@dataclass(frozen=True)
class Placement:
    """The extents of a new volume, or those added to one, in the order of its legs."""

    data: tuple[Leg, ...]
    metadata: tuple[Leg, ...]

    @property
    def legs(self) -> tuple[Leg, ...]:
        return tuple(meta + data for meta, data in zip(self.metadata, self.data, strict=True))

    @property
    def leg_extents(self) -> int:
        """What each leg has for data."""
        return per_disk(self.data[0]).total()

    def steps(self) -> list[tuple[Run, ...]]:
        """The data, cut wherever any leg changes run: each step has one run a leg, all of one length."""
        queues = [list(leg) for leg in self.data]
        steps = []
        while queues[0]:
            length = min(queue[0].length for queue in queues)
            steps.append(tuple(queue[0]._replace(length=length) for queue in queues))
            queues = [_without_first(queue, length) for queue in queues]
        return steps


def place(free_by_leg: Sequence[Sequence[Run]], data_extents: int, metadata_extents: int) -> Placement:
    """Place a new volume. Each leg's metadata is on the disk where its data starts."""
    legs = []
    for free in free_by_leg:
        runs = best_fit(free, metadata_extents + data_extents)
        metadata = (runs[0]._replace(length=metadata_extents),) if metadata_extents else ()
        legs.append(
            (runs[0].length <= metadata_extents, metadata, tuple(_without_first(runs, metadata_extents)))
        )
    # LVM numbers a new volume's legs by the size of their first run. Those whose metadata lies apart
    # from their data have the shortest, so they go last for its order to be ours.
    legs.sort(key=lambda leg: leg[0])
    return Placement(tuple(data for _, _, data in legs), tuple(metadata for _, metadata, _ in legs))


def extend(free_by_leg: Sequence[Sequence[Run]], legs: Sequence[Leg], extents: int) -> Placement:
    """Place more data for each leg: straight after its end, or else on its disks, where that has room."""
    data = []
    for free, leg in zip(free_by_leg, legs, strict=True):
        disks = {run.disk for run in leg}
        next_to_it = [run for run in free if leg and (run.disk, run.start) == (leg[-1].disk, leg[-1].end)]
        on_its_disks = [run for run in free if run.disk in disks]
        choices = (runs for runs in (next_to_it, on_its_disks) if per_disk(runs).total() >= extents)
        data.append(tuple(best_fit(next(choices, free), extents)))
    return Placement(tuple(data), ((),) * len(data))


def best_fit(free: Sequence[Run], extents: int) -> list[Run]:
    """Take the smallest run that is enough; else the smallest disk that is; else use up the largest disk."""
    taken: list[Run] = []
    while extents:
        fitting = [run for run in free if run.length >= extents]
        if fitting:
            return [*taken, min(fitting, key=lambda run: (run.length, run))._replace(length=extents)]
        sizes = sorted((size, disk) for disk, size in per_disk(free).items())
        size, disk = next((entry for entry in sizes if entry[0] >= extents), sizes[-1])
        runs = sorted((run for run in free if run.disk == disk), key=lambda run: -run.length)
        if size >= extents:
            runs, free = runs[:1], runs[1:]
        else:
            free = [run for run in free if run.disk != disk]
        taken += runs
        extents -= per_disk(runs).total()
    return taken


def _without_first(runs: list[Run], extents: int) -> list[Run]:
    first, *rest = runs
    left = Run(first.disk, first.start + extents, first.length - extents)
    return [left, *rest] if first.length > extents else rest
