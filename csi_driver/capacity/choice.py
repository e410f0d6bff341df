"""A choice among a class's disks, which is what hints come to once their names are looked up."""

from collections.abc import Sequence
from dataclasses import dataclass

from csi_driver.capacity.extents import Run, per_disk


@dataclass(frozen=True)
class Choice:
    barred: frozenset[str] = frozenset()
    # Disks to keep off where a leg fits without them, the most pressing first.
    shunned: tuple[frozenset[str], ...] = ()

    def allowed(self, free: Sequence[Run]) -> list[Run]:
        return [run for run in free if run.disk not in self.barred]

    def best(self, free: Sequence[Run], data_extents: int, metadata_extents: int = 0) -> list[Run]:
        """Those of a leg's free runs that meet the most wishes, and still hold it."""
        runs = self.allowed(free)
        for disks in self.shunned:
            fewer = [run for run in runs if run.disk not in disks]
            if room_in(fewer, metadata_extents) >= data_extents:
                runs = fewer
        return runs


ANYWHERE = Choice()


def room_in(free: Sequence[Run], metadata_extents: int) -> int:
    """The data extents of the largest leg on these runs. Its metadata needs a disk with data on it."""
    disks = per_disk(free)
    return disks.total() - metadata_extents if max(disks.values(), default=0) > metadata_extents else 0
