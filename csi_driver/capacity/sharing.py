"""The leg assignment: which leg each disk of a class serves."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain

from csi_driver.capacity.extents import Held, Pool, Shape, per_disk
from csi_driver.capacity.layouts import Layout
from csi_driver.capacity.partition import partition

Shares = tuple[frozenset[str], ...]


@dataclass(frozen=True)
class Sharing:
    # The disks of each leg.
    shares: Shares
    # A digest of what the choice was made from. While that stands, so does the choice.
    basis: str


def share_out(pool: Pool, layout: Layout, recorded: Sharing | None) -> Sharing:
    """The recorded leg assignment if it still applies, else the best one around the volumes that exist."""
    if recorded is None or len(recorded.shares) != layout.legs:
        shares = _deal(pool, layout, _pins(pool, layout, {}))
    elif recorded.basis == _basis(pool, layout, recorded.shares):
        return recorded
    else:
        shares = _share_again(pool, layout, tuple(share & set(pool.disks) for share in recorded.shares))
    return Sharing(shares, _basis(pool, layout, shares))


def leg_sizes(pool: Pool, layout: Layout, shares: Shares) -> list[int]:
    """The extents that each leg offers while it holds no volume of ours."""
    usable = usable_extents(pool, shares)
    return [sum(usable[disk] for disk in share) - _held_back(usable, layout, share) for share in shares]


def leg_rooms(pool: Pool, layout: Layout, shares: Shares) -> list[int]:
    """The extents that each leg offers now."""
    usable, free = usable_extents(pool, shares), per_disk(pool.offered)
    return [sum(free[disk] for disk in share) - _held_back(usable, layout, share) for share in shares]


def shares_of(volume: Held, shares: Shares) -> dict[int, int]:
    """Pair a volume's legs with shares, one to one, by where most of their extents lie."""
    overlaps = sorted(
        (-sum(run.length for run in runs if run.disk in disks), leg, share)
        for leg, runs in enumerate(volume.legs)
        for share, disks in enumerate(shares)
    )
    pairs: dict[int, int] = {}
    for _, leg, share in overlaps:
        if leg not in pairs and share not in pairs.values():
            pairs[leg] = share
    return pairs


def _held_back(usable: Counter[str], layout: Layout, share: frozenset[str]) -> int:
    """A leg's metadata shares a disk with the start of its data, so a disk's last extent cannot start
    a leg. With this much kept free, some disk has two extents for as long as anything is available."""
    return layout.metadata_extents * max(0, sum(usable[disk] > 0 for disk in share) - 1)


def usable_extents(pool: Pool, shares: Shares) -> Counter[str]:
    """Each disk's extents, less what is foreign or lies against the leg assignment."""
    usable = pool.not_foreign.copy()
    astray = (volumes for shape, volumes in pool.by_shape.items() if not _follows(shape, shares))
    for volume in chain.from_iterable(astray):
        pairs = shares_of(volume, shares)
        for leg, runs in enumerate(volume.legs):
            usable.subtract(per_disk(r for r in runs if leg not in pairs or r.disk not in shares[pairs[leg]]))
    return +usable


def _follows(shape: Shape, shares: Shares) -> bool:
    """Whether each leg lies wholly in a share of its own."""
    homes = {next((share for share in shares if leg and share.issuperset(leg)), None) for leg in shape}
    return None not in homes and len(homes) == len(shape)


def _basis(pool: Pool, layout: Layout, shares: Shares) -> str:
    usable = usable_extents(pool, shares)
    facts = [layout.name, *(f"{disk}={usable[disk]}" for disk in sorted(pool.disks))]
    return hashlib.sha256(" ".join(facts).encode()).hexdigest()[:16]


def _share_again(pool: Pool, layout: Layout, old: Shares) -> Shares:
    """Move disks between legs only where that raises the total and does not lower what is available."""
    former = {disk: leg for leg, share in enumerate(old) for disk in share}
    pins = _pins(pool, layout, former)
    kept, fresh = _deal(pool, layout, pins | former), _deal(pool, layout, pins)
    larger = min(leg_sizes(pool, layout, fresh)) > min(leg_sizes(pool, layout, kept))
    as_roomy = min(leg_rooms(pool, layout, fresh)) >= min(leg_rooms(pool, layout, old))
    return fresh if larger and as_roomy else kept


def _deal(pool: Pool, layout: Layout, pins: Mapping[str, int]) -> Shares:
    # Charging every disk for the hold-back overcharges each leg alike, by one disk's worth.
    extents = pool.not_foreign
    weight = {disk: max(0, extents[disk] - layout.metadata_extents) for disk in pool.disks}
    loose = sorted(set(pool.disks) - set(pins))
    bases = [sum(weight[disk] for disk in pins if pins[disk] == leg) for leg in range(layout.legs)]
    legs = {**pins, **dict(zip(loose, partition([weight[disk] for disk in loose], bases), strict=True))}
    return tuple(frozenset(disk for disk in legs if legs[disk] == leg) for leg in range(layout.legs))


def _pins(pool: Pool, layout: Layout, former: Mapping[str, int]) -> dict[str, int]:
    """The legs that existing volumes tie their disks to. A volume that contradicts others ties none."""
    disks = set(pool.disks)
    shapes = {
        tuple(tuple(disk for disk in leg if disk in disks) for leg in shape)
        for shape in pool.by_shape
        if len(shape) == layout.legs
    }
    pins: dict[str, int] = {}

    def urgency(shape: Shape) -> tuple[bool, int]:
        # First those that fit the former leg assignment, then those that leave the least to guess.
        return _fit(shape, former, {}) is not None, sum(disk in pins for leg in shape for disk in leg)

    waiting = sorted(shapes)
    while waiting:
        shape = max(waiting, key=urgency)
        waiting.remove(shape)
        pins |= _fit(shape, pins, former) or {}
    return pins


def _fit(shape: Shape, pins: Mapping[str, int], former: Mapping[str, int]) -> dict[str, int] | None:
    """Give each leg of a volume a share of its own that agrees with `pins`, and if it can with `former`."""
    tied = [{pins[disk] for disk in leg if disk in pins} for leg in shape]
    taken = [share for shares in tied for share in shares]
    disks = [disk for leg in shape for disk in leg]
    if (
        any(len(shares) > 1 for shares in tied)
        or len(set(taken)) < len(taken)
        or len(set(disks)) < len(disks)
    ):
        return None
    untaken = [share for share in range(len(shape)) if share not in taken]
    for leg, shares in sorted(
        zip(shape, tied, strict=True), key=lambda pair: former.keys().isdisjoint(pair[0])
    ):
        if not shares:
            share = next((former[disk] for disk in leg if former.get(disk) in untaken), untaken[0])
            untaken.remove(share)
            shares.add(share)
    return {disk: share for leg, (share,) in zip(shape, tied, strict=True) for disk in leg}
