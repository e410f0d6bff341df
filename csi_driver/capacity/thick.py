"""The ledger of a thick class. The figures and the extents both come from here, so they agree."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from csi_driver.capacity import headers, placement
from csi_driver.capacity.choice import ANYWHERE, Choice, room_in
from csi_driver.capacity.extents import Held, Pool, Run, per_disk
from csi_driver.capacity.figures import Figures, figures_of, round_up
from csi_driver.capacity.layouts import Layout, layout_of
from csi_driver.capacity.placement import Placement
from csi_driver.capacity.sharing import Shares, leg_rooms, leg_sizes, shares_of
from csi_driver.config import StorageClass
from csi_driver.errors import OutOfRange
from csi_driver.units import bytes_of


@dataclass(frozen=True)
class ThickLedger:
    settings: StorageClass
    pool: Pool
    shares: Shares

    @cached_property
    def layout(self) -> Layout:
        return layout_of(self.settings.layout)

    @property
    def step(self) -> int:
        return self.layout.data_legs * self.pool.extent_bytes

    @cached_property
    def header_extents(self) -> int:
        """On each leg, for each volume slot."""
        return headers.set_aside(self.settings, self.step, self.pool.headers) // self.step

    @property
    def slot_extents(self) -> int:
        """What is set aside on each leg for each volume slot: RAID metadata, and a header of encryption."""
        return self.layout.metadata_extents + self.header_extents

    @cached_property
    def figures(self) -> Figures:
        layout, pool, step = self.layout, self.pool, self.step
        if pool.extent_bytes < layout.min_extent_bytes:
            return Figures(step).blocked(
                f"{layout.name} needs extents of at least {layout.min_extent_bytes} bytes, "
                f"and the group's have {pool.extent_bytes}"
            )
        if len(pool.disks) < layout.legs:
            tagged = f" tagged {self.settings.disk_tag}" if self.settings.disk_tag else ""
            return Figures(step).blocked(
                f"{layout.name} needs {layout.legs} disks{tagged}, and the group has {len(pool.disks)}"
            )
        metadata = self.settings.max_volumes * self.slot_extents
        smallest = min(leg_sizes(pool, layout, self.shares))
        bare = max(0, smallest - metadata) * step
        spare = round_up(bytes_of(self.settings.spare, bare), step) // step
        # What copies borrow comes out of the spare first.
        lent = per_disk(pool.lent)
        free = min(
            room - max(0, spare - sum(lent[disk] for disk in share))
            for room, share in zip(self._unreserved, self.shares, strict=True)
        )
        granted = pool.granted
        figures = figures_of(self.settings, step, bare - spare * step, free * step, granted, bare)
        if smallest <= metadata + spare:
            return figures.blocked(
                f"the smallest leg has {smallest} extents, of which the metadata for maxVolumes takes "
                f"{metadata} and spare takes {spare}"
            )
        if self.settings.share and sum(granted) > bare:
            return figures.blocked(f"it holds {sum(granted)} bytes, and its share has room for {bare}")
        return figures

    @cached_property
    def _unreserved(self) -> list[int]:
        """Each leg's free extents, less the metadata set aside for the volumes still to come."""
        slots = max(0, self.settings.max_volumes - len(self.pool.volumes))
        rooms = leg_rooms(self.pool, self.layout, self.shares)
        return [room - slots * self.slot_extents for room in rooms]

    def _free_on(self, disks: frozenset[str]) -> list[Run]:
        return [run for run in self.pool.offered if run.disk in disks]

    def _located(self, offered: Iterable[Run], after: Run | None = None) -> list[Run]:
        """The free extents that runs of a budget stand for: straight `after` a run, or by best fit."""
        located: list[Run] = []
        for disk, count in per_disk(offered).items():
            free = [run for run in self.pool.free if run.disk == disk]
            next_to = [r for r in free if after and r[:2] == (after.disk, after.end) and r.length >= count]
            located += placement.best_fit(next_to or free, count)
        return located

    def room_within(self, choice: Choice, growing: bool = False) -> int:
        """The bytes that the disks which are not barred can hold of a new volume, or of one that grows."""
        metadata = 0 if growing else self.layout.metadata_extents
        legs = (room_in(choice.allowed(self._free_on(share)), metadata) for share in self.shares)
        header = 0 if growing else self.header_extents
        return min(self.figures.room, max(0, min(legs) - header) * self.step)

    def place(self, size_bytes: int, choice: Choice = ANYWHERE) -> Placement:
        """Extents for a new volume, of a multiple of the step and at most `available` plus a header."""
        extents = size_bytes // self.step, self.layout.metadata_extents
        chosen = placement.place([choice.best(self._free_on(s), *extents) for s in self.shares], *extents)
        if self.pool.budget is None:
            return chosen
        return placement.place([self._located(leg) for leg in chosen.legs], *extents)

    def extend(self, volume: Held, more_bytes: int, choice: Choice = ANYWHERE) -> Placement:
        """Extents to grow a volume by a multiple of the step, and by at most `room`."""
        if len(volume.legs) != self.layout.legs:
            raise OutOfRange(f"the volume has {len(volume.legs)} legs, and its class has {self.layout.legs}")
        extents = more_bytes // self.step
        free = []
        for leg, share in sorted(shares_of(volume, self.shares).items()):
            # Only a volume that was moved by hand has other legs on this leg's share.
            others = {run.disk for other, runs in enumerate(volume.legs) if other != leg for run in runs}
            free.append(choice.best(self._free_on(self.shares[share] - others), extents))
        if any(per_disk(runs).total() < extents for runs in free):
            raise OutOfRange(
                "the volume lies against the class's leg assignment, and has no room to keep its legs apart"
            )
        chosen = placement.extend(free, volume.legs, extents)
        if self.pool.budget is None:
            return chosen
        located = [self._located(new, *old[-1:]) for old, new in zip(volume.legs, chosen.data, strict=True)]
        return placement.extend(located, volume.legs, extents)

    @property
    def lendable_bytes(self) -> int:
        """On all legs together. That includes `spare`."""
        return sum(max(0, room) for room in self._unreserved) * self.pool.extent_bytes

    def lend(self, extents: int) -> list[Run]:
        """Up to so many extents for a temporary snapshot, from the legs that will miss them least."""
        rooms = [max(0, room) for room in self._unreserved]
        # Level the legs down from the top: find the lowest level that gives no more than is wanted.
        low, high = 0, max(rooms)
        while low < high:
            level = (low + high) // 2
            if sum(max(0, room - level) for room in rooms) <= extents:
                high = level
            else:
                low = level + 1
        takes = [max(0, room - low) for room in rooms]
        for leg, room in enumerate(rooms):
            if sum(takes) < extents and room >= low > 0:
                takes[leg] += 1
        runs = [
            run
            for share, take in zip(self.shares, takes, strict=True)
            for run in placement.best_fit(self._free_on(share), take)
        ]
        return self._located(runs) if self.pool.budget else runs
