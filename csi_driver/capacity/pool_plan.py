"""The sizes and extents of a thin pool that is built from parts: at first, and as it grows.

The data has the legs of its backing. The metadata is mirrored over some of the same legs, and LVM's spare
takes what the legs have over. In a budget, room is kept for the metadata and the spare to reach their
largest size, so the data's size does not depend on how far they have come.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from csi_driver import config
from csi_driver.capacity.extents import Held, Pool, Run, merged, per_disk, without
from csi_driver.capacity.layouts import Layout, layout_of
from csi_driver.capacity.placement import Placement
from csi_driver.capacity.sharing import Shares, Sharing, leg_rooms, leg_sizes, share_out, shares_of
from csi_driver.capacity.thick import ThickLedger

_LEAST_CHUNK_BYTES = 64 << 10
_MOST_CHUNK_BYTES = 1 << 30
_BYTES_PER_CHUNK = 64
_LEAST_METADATA_BYTES = 4 << 20
# LVM zeroes all of it, and the spare, within one command's deadline.
_MOST_FIRST_METADATA_BYTES = 1 << 30
# Just under what the kernel can use.
_MOST_METADATA_BYTES = 63 << 28
# Snapshots map the same chunks again.
_METADATA_GROWTH = 4
_MOST_COPIES = 10


def chunk_bytes_for(data_bytes: int) -> int:
    """As small as the metadata allows, since a chunk is zeroed or copied whole at its first write."""
    chunk = _LEAST_CHUNK_BYTES
    while _mapping_bytes(data_bytes, chunk) > _MOST_FIRST_METADATA_BYTES and chunk < _MOST_CHUNK_BYTES:
        chunk *= 2
    return chunk


def _mapping_bytes(data_bytes: int, chunk_bytes: int) -> int:
    return data_bytes // chunk_bytes * _BYTES_PER_CHUNK


def metadata_copies(backing: Layout) -> int:
    """One more than the most legs that the data can lose."""
    return min(backing.legs - backing.data_legs + 1, _MOST_COPIES)


def _mirror(copies: int) -> config.ThickSettings:
    return config.Raid1(copies) if copies > 1 else config.Linear()


class Part(NamedTuple):
    layout: Layout
    placement: Placement


class NewPool(NamedTuple):
    chunk_bytes: int
    data: Part
    metadata: Part
    # Empty if none is to be made.
    spare: tuple[Run, ...]


class Built(NamedTuple):
    """A pool that exists. Its metadata is linear or mirrored, on no more legs than its data."""

    chunk_bytes: int
    data: Held
    metadata: Held


@dataclass(frozen=True)
class Site:
    """The disks of a pool, whether or not it is built. Counts are of extents on each leg."""

    backing: config.ThickSettings
    disks: Pool
    recorded: Sharing | None = None
    built: Built | None = None
    # The extents of LVM's spare that count against the budget.
    spare: tuple[Run, ...] = ()
    # Of a pool that has no budget, and so never grows.
    size_bytes: int | None = None

    @cached_property
    def layout(self) -> Layout:
        return layout_of(self.backing)

    @property
    def step(self) -> int:
        return self.layout.data_legs * self.disks.extent_bytes

    @cached_property
    def sharing(self) -> Sharing:
        return share_out(self._pool, self.layout, self.recorded)

    @cached_property
    def _pool(self) -> Pool:
        return replace(self.disks, volumes=(self.built.data,)) if self.built else self.disks

    @cached_property
    def _rooms(self) -> list[int]:
        return leg_rooms(self._pool, self.layout, self.sharing.shares)

    @cached_property
    def _bare_bytes(self) -> int:
        """What the metadata is sized for. It does not depend on what is free."""
        return (
            self.size_bytes
            or max(0, min(leg_sizes(self._pool, self.layout, self.sharing.shares))) * self.step
        )

    @cached_property
    def _chunk_bytes(self) -> int:
        return self.built.chunk_bytes if self.built else chunk_bytes_for(self._bare_bytes)

    def _metadata_extents(self, size_bytes: int) -> int:
        extent = self.disks.extent_bytes
        return max(1, min(-(-size_bytes // extent), _MOST_METADATA_BYTES // extent))

    @cached_property
    def _least_metadata(self) -> int:
        """Enough to map every chunk once."""
        mapping = _mapping_bytes(self._bare_bytes, self._chunk_bytes)
        return self._metadata_extents(max(mapping, _LEAST_METADATA_BYTES))

    @cached_property
    def _most_metadata(self) -> int:
        if self.size_bytes:
            return self._least_metadata
        mapping = _METADATA_GROWTH * _mapping_bytes(self._bare_bytes, self._chunk_bytes)
        return self._metadata_extents(max(mapping, 2 * self._least_metadata * self.disks.extent_bytes))

    def _beside_the_spare(self, rooms: list[int], metadata: int) -> int:
        """The data that these rooms hold, with enough over for a spare of the metadata's size."""
        owed = max(0, metadata - per_disk(self.spare).total())
        return min(*rooms, (sum(rooms) - owed) // len(rooms))

    # A new pool.

    @cached_property
    def _first_homes(self) -> list[int]:
        """The legs for the metadata: the roomiest."""
        legs = sorted(range(self.layout.legs), key=lambda leg: -self._rooms[leg])
        return legs[: metadata_copies(self.layout)]

    @cached_property
    def _first_rooms(self) -> list[int]:
        """For the data and the spare."""
        raid = self.layout.metadata_extents
        return [
            room - raid - (self._most_metadata + raid) * (leg in self._first_homes)
            for leg, room in enumerate(self._rooms)
        ]

    @cached_property
    def _first_data(self) -> int:
        if self.size_bytes:
            return -(-self.size_bytes // self.step)
        return self._beside_the_spare(self._first_rooms, self._most_metadata)

    @cached_property
    def obstacle(self) -> str | None:
        """Why no new pool fits."""
        layout, disks = self.layout, self.disks
        if disks.extent_bytes < layout.min_extent_bytes:
            return f"{layout.name} needs extents of at least {layout.min_extent_bytes} bytes"
        if len(disks.disks) < layout.legs:
            return f"{layout.name} needs {layout.legs} disks, and the class has {len(disks.disks)}"
        most = self._beside_the_spare(self._first_rooms, self._most_metadata) * self.step
        if most < max(self.size_bytes or 0, self._chunk_bytes):
            return (
                f"as {layout.name}, what is free of its {'disks' if self.size_bytes else 'share'} holds "
                f"{max(0, most)} bytes of data beside the metadata and LVM's spare"
            )
        return None

    def new_pool(self, with_spare: bool) -> NewPool:
        """There must be no obstacle."""
        shares, pool = self.sharing.shares, self._pool

        def take(layout: config.ThickSettings, legs: Iterable[int], extents: int) -> Part:
            nonlocal pool
            ledger = _ledger(layout, pool, tuple(shares[leg] for leg in legs))
            placement = ledger.place(extents * ledger.step)
            pool = _less(pool, [run for leg in placement.legs for run in leg])
            return Part(ledger.layout, placement)

        metadata = take(_mirror(len(self._first_homes)), self._first_homes, self._least_metadata)
        data = take(self.backing, range(len(shares)), self._first_data)
        spare: list[Run] = []
        for room, leg in sorted(((room, leg) for leg, room in enumerate(self._first_rooms)), reverse=True):
            extents = min(room - self._first_data, self._least_metadata - per_disk(spare).total())
            if with_spare and extents:
                spare += take(config.Linear(), [leg], extents).placement.data[0]
        return NewPool(self._chunk_bytes, data, metadata, merged(spare))

    # A pool that exists, in a budget.

    @property
    def _built(self) -> Built:
        assert self.built
        return self.built

    @property
    def _metadata(self) -> int:
        return self._built.metadata.size_bytes // self.disks.extent_bytes

    def _rooms_for(self, part: Held) -> dict[int, int]:
        """By the legs that the part lies on, what it can take there and keep its own legs apart."""
        free, shares = per_disk(self._pool.offered), self.sharing.shares
        rooms = {}
        for own, leg in sorted(shares_of(part, shares).items()):
            others = {disk for other, disks in enumerate(part.shape) if other != own for disk in disks}
            rooms[leg] = self._rooms[leg] - sum(free[disk] for disk in shares[leg] & others)
        return rooms

    @cached_property
    def outgrows_a_leg(self) -> bool:
        """Whether a leg of the data is larger than the budget of that leg's disks."""
        held, budget = per_disk(self._built.data.runs), self.disks.not_foreign
        return any(sum(held[disk] - budget[disk] for disk in leg) > 0 for leg in self.sharing.shares)

    @cached_property
    def more_data(self) -> int:
        built, shares = self._built, self.sharing.shares
        overdrawn = per_disk([*built.data.runs, *built.metadata.runs, *self.spare]) - self.disks.not_foreign
        homes = shares_of(built.metadata, shares).values()
        most_metadata = max(self._most_metadata, self._metadata)
        rooms = [
            room
            - sum(overdrawn[disk] for disk in shares[leg])
            - (most_metadata - self._metadata) * (leg in homes)
            for leg, room in self._rooms_for(built.data).items()
        ]
        mappable = _MOST_METADATA_BYTES // _BYTES_PER_CHUNK * built.chunk_bytes - built.data.size_bytes
        return max(0, min(self._beside_the_spare(rooms, most_metadata), mappable // self.step))

    @cached_property
    def spreads(self) -> bool:
        """Whether the data would grow onto a disk that has none of it."""
        used = {run.disk for run in self._built.data.runs}
        legs = self.grow_data().placement.legs if self.more_data else ()
        return any(run.disk not in used for leg in legs for run in leg)

    def more_metadata(self, filling: bool) -> int:
        """It doubles when it is filling, and keeps up with the budget in any case."""
        wanted = max(self._least_metadata, min(2 * self._metadata, self._most_metadata) * filling)
        if wanted <= self._metadata:
            return 0
        return max(0, min(wanted - self._metadata, *self._rooms_for(self._built.metadata).values()))

    def grow_data(self) -> Part:
        ledger = _ledger(self.backing, self._pool, self.sharing.shares)
        return Part(ledger.layout, ledger.extend(self._built.data, self.more_data * self.step))

    def grow_metadata(self, filling: bool) -> Part:
        metadata = self._built.metadata
        homes = tuple(self.sharing.shares[leg] for leg in sorted(self._rooms_for(metadata)))
        ledger = _ledger(_mirror(len(homes)), self._pool, homes)
        return Part(ledger.layout, ledger.extend(metadata, self.more_metadata(filling) * ledger.step))


def _ledger(layout: config.ThickSettings, pool: Pool, shares: Shares) -> ThickLedger:
    """Only to place with."""
    return ThickLedger(config.StorageClass("", layout), pool, shares)


def _less(pool: Pool, taken: list[Run]) -> Pool:
    budget = pool.budget and replace(pool.budget, left=pool.budget.left - per_disk(taken))
    return replace(pool, free=without(pool.free, taken), budget=budget)
