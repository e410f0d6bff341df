"""Which legs of a volume are lost, and whether enough are left. The kernel is asked anew each time.

A leg is lost if it is vacant or touches a missing disk, if the kernel has dropped it, while it is rebuilt,
or if it is known to be stale.
LVM's own health field cannot tell these apart, and calls a volume partial however many legs it has left.
"""

import os
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace

from csi_driver.capacity import Leg
from csi_driver.host import mapper, targets
from csi_driver.lvm import stale_legs, superblocks
from csi_driver.lvm.model import LogicalVolume, Part, VolumeGroup, device_name
from csi_driver.lvm.superblocks import Superblock


def survives(segment_type: str, legs: int, lost: Set[int]) -> bool:
    """Whether all data can be read without the legs of these numbers."""
    match segment_type.partition("_")[0]:
        case "raid1":
            return len(lost) < legs
        case "raid4" | "raid5":
            return len(lost) <= 1
        case "raid6":
            return len(lost) <= 2
        case "raid10":
            return not any({leg, leg + 1} <= lost for leg in range(0, legs, 2))
    return not lost


def is_missing(leg: Leg, missing_disks: Set[str]) -> bool:
    return not leg or any(run.disk in missing_disks for run in leg)


def better_copies(vg: VolumeGroup, disk: str, away: Set[str]) -> set[str]:
    """For a disk that has returned, and may have missed writes: those of the disks that are `away` without
    which an array would be read from it. Once it had been written to, its old data would win."""
    found: set[str] = set()
    for part in (part for lv in vg.volumes.values() for part in lv.parts if disk in part.disks):
        without_it, with_it = (
            {n for n, leg in enumerate(part.legs) if is_missing(leg, each)}
            for each in (away | {disk}, away - {disk})
        )
        kind, count = part.segment_type, len(part.legs)
        if part.is_raid and survives(kind, count, with_it) and not survives(kind, count, without_it):
            found |= part.disks & (away - {disk})
    return found


@dataclass(frozen=True)
class PartState:
    part: Part
    # The legs that touch a missing disk, or are vacant.
    missing: frozenset[int]
    # None unless it is an active RAID array.
    array: targets.Raid | None
    # The legs that have fallen behind, and have not been seen to catch up.
    stale: frozenset[int] = frozenset()
    # Those whose rebuild was cut off, as far as it matters while the array is inactive.
    unfinished: frozenset[int] = frozenset()

    @property
    def dropped(self) -> frozenset[int]:
        """The legs that the kernel has dropped, though their disks are here."""
        return self.array.dropped - self.missing if self.array else frozenset()

    @property
    def rebuilding(self) -> frozenset[int]:
        return self.array.rebuilding - self.missing if self.array else self.unfinished

    @property
    def lost(self) -> frozenset[int]:
        return self.missing | self.dropped | self.rebuilding | self.stale

    @property
    def stale_disks(self) -> frozenset[str]:
        """Those of the stale legs that are here, if the part could be read only by believing them."""
        others = self.missing | self.dropped | self.rebuilding
        if self.readable or not survives(self.part.segment_type, len(self.part.legs), others):
            return frozenset()
        return frozenset(run.disk for leg in self.stale - others for run in self.part.legs[leg])

    @property
    def readable(self) -> bool:
        return survives(self.part.segment_type, len(self.part.legs), self.lost)

    @property
    def shared_disks(self) -> list[str]:
        """The disks that hold more than one leg of a RAID array."""
        legs = self.part.legs if self.part.is_raid else ()
        disks = [disk for leg in legs for disk in {run.disk for run in leg}]
        return sorted({disk for disk in disks if disks.count(disk) > 1})


@dataclass(frozen=True)
class Redundancy:
    parts: tuple[PartState, ...]
    active: bool
    # The missing disks that it touches.
    missing_disks: frozenset[str]
    # The disks that are here, but that its active device does not use: they have come back under another
    # device number, or were away when it was activated.
    unused_disks: frozenset[str]

    @property
    def readable(self) -> bool:
        return all(part.readable for part in self.parts)

    @property
    def stale_disks(self) -> frozenset[str]:
        return frozenset().union(*(part.stale_disks for part in self.parts))

    @property
    def dead_disks(self) -> frozenset[str]:
        """The unused disks for which no other leg stands in."""
        plain = (each.part.disks for each in self.parts if not each.array)
        return self.unused_disks & frozenset().union(*plain)

    @property
    def needs_refresh(self) -> bool:
        return bool(self.unused_disks) or any(part.dropped for part in self.parts)

    @property
    def rebuilding(self) -> bool:
        return any(part.rebuilding for part in self.parts)


def examine(vg: VolumeGroup, lv: LogicalVolume) -> Redundancy:
    """For a thin volume, that of its pool. For a classic snapshot, that of its own extents."""
    holder = vg.holder_of(lv)
    unused = _unused_disks(vg, holder)
    missing = frozenset(disk for part in holder.parts for disk in part.disks.intersection(vg.missing_disks))
    parts = parts_of(vg, holder, unused or frozenset())
    return Redundancy(parts, unused is not None, missing, unused or frozenset())


def _unused_disks(vg: VolumeGroup, holder: LogicalVolume) -> frozenset[str] | None:
    """None unless it is active."""
    # A pool can be active under its volumes without a device of its own name.
    names = (f"{holder.device_name}-tpool",) * holder.is_thin_pool + (holder.device_name,)
    if (name := next(filter(mapper.is_live, names), None)) is None:
        return None
    disks = {disk for part in holder.parts for disk in part.disks}
    return _not_under(name, vg, disks.difference(vg.missing_disks))


def parts_of(vg: VolumeGroup, holder: LogicalVolume, unused: Set[str] | None = None) -> tuple[PartState, ...]:
    """Whoever looks at an active array also brings the record of its stale legs up to date. A caller that
    knows the `unused` disks has their legs recorded too, before a write makes the kernel drop them."""
    missing_disks, found = frozenset(vg.missing_disks), []
    for part in holder.parts:
        missing = frozenset(n for n, leg in enumerate(part.legs) if is_missing(leg, missing_disks))
        known = stale_legs.read(holder, part) if part.is_raid else stale_legs.Stale()
        array = targets.raid(device_name(vg.name, part.name)) if part.is_raid else None
        state = PartState(part, missing, array)
        stale = frozenset(leg for leg in known.legs if leg < len(part.legs))
        if stale - missing and not replace(state, stale=stale).readable:
            stale &= _still_stale(known, superblocks.of_all(vg, part))
        if known.legs & missing:
            stale |= known.doubted
        # An array that rests on a stale leg, as when the host has started it, calls that leg in sync.
        if state.array and replace(state, stale=stale).readable:
            if unused is None and stale - state.lost:
                unused = _unused_disks(vg, holder)
            behind = state.lost | {n for n, leg in enumerate(part.legs) if is_missing(leg, unused or set())}
            if not replace(state, stale=behind).readable:
                behind = state.lost | stale
            if behind != known.legs or known.doubted:
                stale_legs.write(holder, part, stale_legs.Stale(behind, known.overruled))
            stale = state.lost
        to_read = stale - missing if missing and not state.array else ()
        unfinished = (n for n in to_read if not ((it := superblocks.read(vg, part.legs[n])) and it.is_whole))
        to_rebuild = {leg for leg, _ in part.misnamed} - missing
        found.append(replace(state, stale=stale, unfinished=frozenset({*unfinished, *to_rebuild})))
    return tuple(found)


def _still_stale(known: stale_legs.Stale, found: Mapping[int, Superblock]) -> frozenset[int]:
    """The legs on record, but for those that have caught up while no driver looked."""
    others = [each for leg, each in found.items() if leg not in known.legs]
    return known.legs - {
        leg
        for leg, own in found.items()
        if others and own.is_whole and not known.overruled
        if all(own.events >= other.events and not other.saw_drop_out(leg) for other in others)
    }


def note_use_of_stale_legs(holder: LogicalVolume, state: PartState) -> None:
    """For an array that is in use, though by the record it rests on a stale leg. Only both disks together
    can tell whether that leg had caught up. Until they have, neither is served alone."""
    known = stale_legs.read(holder, state.part)
    if (others := (state.missing | state.dropped) - known.legs) - known.doubted:
        stale_legs.write(holder, state.part, stale_legs.Stale(known.legs, known.overruled, others))


def accept_stale(vg: VolumeGroup, disk: str) -> None:
    """On an operator's word: this disk's legs count as the newest, wherever an array has no others."""
    for lv in vg.volumes.values():
        for each in parts_of(vg, lv) if disk in vg.disks_under(lv) else ():
            if disk in each.stale_disks:
                rivals = each.missing - each.stale or each.missing
                newer = {run.disk for leg in rivals for run in each.part.legs[leg]}
                own = {n for n, leg in enumerate(each.part.legs) if any(run.disk == disk for run in leg)}
                stale_legs.write(lv, each.part, stale_legs.Stale(each.lost - own, frozenset(newer)))


def rival_disks(vg: VolumeGroup, holder: LogicalVolume, part: Part) -> set[str]:
    """The disks here whose stale legs have been written to on their own. The kernel would take such a leg for
    the newest, or mend only a part of it."""
    known = stale_legs.read(holder, part)
    if not known.legs:
        return set()
    found = superblocks.of_all(vg, part)
    newer = {leg: each for leg, each in found.items() if leg not in known.legs}

    def is_ahead(own: Superblock) -> bool:
        """In a tie, the kernel believes whichever leg comes first."""
        newest = max(each.events for each in newer.values())
        return own.events > newest or (own.events == newest and any(map(own.saw_drop_out, newer)))

    ahead = {leg for leg in _still_stale(known, found) & found.keys() if newer and is_ahead(found[leg])}
    # An active array goes on counting while its legs are read.
    if ahead and (array := targets.raid(device_name(vg.name, part.name))):
        ahead -= array.rebuilding
    disks = (known.overruled & part.disks) | {run.disk for leg in ahead for run in part.legs[leg]}
    return {disk for disk in disks if vg.disks[disk].is_here}


def is_rival(vg: VolumeGroup, disk: str) -> bool:
    parts = ((lv, part) for lv in vg.volumes.values() for part in lv.parts if part.is_raid)
    return any(disk in part.disks and disk in rival_disks(vg, lv, part) for lv, part in parts)


def is_halted(vg: VolumeGroup, state: PartState) -> bool:
    """Whether this is an inactive parity array that lacks a leg and was not in sync. It will not start."""
    if state.array or not state.missing or not state.part.has_parity:
        return False
    others = (leg for number, leg in enumerate(state.part.legs) if number not in state.lost)
    newest = max(filter(None, (superblocks.read(vg, leg) for leg in others)), default=None)
    return newest is not None and not newest.is_array_synced


def _not_under(name: str, vg: VolumeGroup, disks: Set[str]) -> frozenset[str]:
    used = mapper.numbers_under(name, "LVM-" + vg.uuid.replace("-", ""))

    def is_unused(uuid: str) -> bool:
        try:
            return os.stat(vg.disks[uuid].path).st_rdev not in used  # noqa: PTH116
        except FileNotFoundError:  # It has gone since the group was read.
            return True

    return frozenset(filter(is_unused, disks))
