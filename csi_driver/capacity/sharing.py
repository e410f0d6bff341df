"""The leg assignment: which leg each disk of a class serves."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

from csi_driver.capacity.extents import Held, Pool, Shape, per_disk
from csi_driver.capacity.layouts import Layout

Shares = tuple[frozenset[str], ...]
SEARCH_STEPS = 400_000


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


def partition(weights: Sequence[int], bases: Sequence[int]) -> list[int]:
    """Return the bin of each weight. Bin `i` starts out holding `bases[i]`."""
    order = sorted(range(len(weights)), key=lambda index: -weights[index])
    search = _Search([weights[index] for index in order], bases)
    best = search.completed([])
    while (start := search.reach(min(search.loads(best)) + 1)) is not None:
        best = search.completed(start)
    return [bin_ for _, bin_ in sorted(zip(order, best, strict=True))]


# Its work is counted in steps and never in time, so the same input gives the same answer on every machine.
class _Search:
    """Weights are heaviest first. A deal lists the bins of the first so many of them."""

    def __init__(self, weights: list[int], bases: Sequence[int]) -> None:
        self.weights = weights
        self.bases = bases
        self.remaining = [*accumulate(reversed(weights), initial=0)][::-1]
        self.steps_left = SEARCH_STEPS

    def loads(self, deal: list[int]) -> list[int]:
        loads = list(self.bases)
        for weight, bin_ in zip(self.weights, deal, strict=False):
            loads[bin_] += weight
        return loads

    def completed(self, deal: list[int]) -> list[int]:
        """Deal the rest to the lightest bins, then even the bins out."""
        loads = self.loads(deal)
        for weight in self.weights[len(deal) :]:
            deal.append(loads.index(min(loads)))
            loads[deal[-1]] += weight
        while self.steps_left > 0 and self._exchange(deal):
            pass
        return deal

    def _exchange(self, deal: list[int]) -> bool:
        """Make the move or swap that helps the lightest bin most. False if none helps."""
        loads = self.loads(deal)
        lightest = loads.index(min(loads))
        returns = [(None, 0), *((i, self.weights[i]) for i, bin_ in enumerate(deal) if bin_ == lightest)]
        self.steps_left -= len(deal) * len(returns)
        best_gain, best = 0, None
        for taken, (weight, donor) in enumerate(zip(self.weights, deal, strict=True)):
            gap = loads[donor] - loads[lightest]
            for given, returned in returns:
                gain = min(weight - returned, gap - weight + returned)
                if gain > best_gain:
                    best_gain, best = gain, (taken, given)
        if best is None:
            return False
        taken, given = best
        if given is not None:
            deal[given] = deal[taken]
        deal[taken] = lightest
        return True

    def reach(self, target: int) -> list[int] | None:
        """The start of a deal that brings every bin to `target`. None if none exists, or steps ran out."""
        stack: list[tuple[list[int], list[int]]] = [([], [max(0, target - base) for base in self.bases])]
        seen = set()
        while stack and self.steps_left > 0:
            deal, needs = stack.pop()
            self.steps_left -= len(needs)
            if not any(needs):
                return deal
            dealt = len(deal)
            state = (dealt, *sorted(needs))
            if sum(needs) > self.remaining[dealt] or state in seen:
                continue
            seen.add(state)
            # Bins with equal needs are alike. The neediest goes on the stack last, to be tried first.
            for need in sorted(set(needs) - {0}):
                bin_, after = needs.index(need), needs.copy()
                after[bin_] = max(0, need - self.weights[dealt])
                stack.append(([*deal, bin_], after))
        return None
