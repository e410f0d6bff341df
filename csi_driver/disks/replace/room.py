"""Where the legs that leave a disk can go: apart from their other legs, within shares, and true to hints."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from itertools import groupby

from csi_driver.capacity import layout_of, placement
from csi_driver.capacity.extents import Held, Leg, Pool, Run, per_disk, without
from csi_driver.capacity.sharing import Shares, share_out, shares_of
from csi_driver.classes import backend_of, shares
from csi_driver.classes.disks import disks_of
from csi_driver.disks.holders import Holder
from csi_driver.lvm import Part
from csi_driver.metadata import Order, group_tags
from csi_driver.node import Classes, Inventory, Volume


class NoPlace(Exception):
    """Its text says why."""


class Room:
    """It keeps track of the legs as they are placed."""

    def __init__(self, inventory: Inventory, classes: Classes, holders: Sequence[Holder], free: Leg) -> None:
        """`free` is on the disks that stay."""
        self._vg, self._classes, self._holders = inventory.vg, classes, holders
        self._free: defaultdict[str, Leg] = defaultdict(tuple)
        for disk, runs in groupby(sorted(free), key=lambda run: run.disk):
            self._free[disk] = tuple(runs)
        self._division = shares.division_of(inventory, classes)
        self._spent: dict[str | None, Counter[str]] = {}
        self._assignments: dict[str, Shares] = {}
        self._hinted = [each for each in holders if any(v.hints.values("apart") for v in each.volumes)]
        # Whether a leg has gone where its first wish was not met.
        self.is_tight = False
        # By the part's name.
        self.legs: dict[str, list[Leg]] = {}

    @property
    def free(self) -> Leg:
        return tuple(run for runs in self._free.values() for run in runs)

    def legs_of(self, part: Part) -> list[Leg]:
        return self.legs.setdefault(part.name, list(part.legs))

    def take(
        self, holder: Holder | None, part: Part, leg: int, extents: int, order: Order, staying: Set[str]
    ) -> Leg:
        """Extents for this leg. With no holder, for LVM's spare."""
        open_disks = {disk for disk in staying if self._vg.disks[disk].allocatable}
        disks = open_disks & {order.onto} if order.onto else open_disks
        if not disks:
            raise NoPlace("its new disk is missing or closed" if order.onto else "no other disk is open")
        others = {run.disk for n, runs in enumerate(self.legs_of(part)) if n != leg for run in runs}
        limits = [("two of its legs would be on one disk", disks - others)]
        limits.append(("the disks that it could go to have shrunk", disks - set(self._vg.shrunken_disks)))
        if part.is_raid:
            limits.append(("two of its legs would be on one drive", disks - self._vg.on_drives_of(others)))
        # A disk's replacement has the same tags and the same volumes, so it meets the same rules.
        if holder and not (order.onto and part.legs[leg]):
            limits += self._limits(holder, open_disks, apart=not order.onto)
        if holder:
            limits.append(("the other disks have larger sectors", self._as_fine_as(part, order.disk)))
        for reason, allowed in limits:
            if not (disks := disks & allowed):
                raise NoPlace(reason)
        wishes = list(self._wishes(holder, part, leg, staying)) if holder and not order.onto else []
        budget = self._left(holder) if holder and not order.onto else None
        free = per_disk(run for disk in sorted(disks) for run in self._free[disk])
        offered = free if budget is None else free & budget
        if offered.total() < extents:
            what = "are free" if free.total() < extents else "are within its class's share"
            sizes = (count * self._vg.extent_bytes for count in (extents, offered.total()))
            raise NoPlace("it needs {} bytes, and only {} {} where it may go".format(*sizes, what))
        for wish in wishes:
            if (fewer := Counter({disk: offered[disk] for disk in wish & set(offered)})).total() >= extents:
                offered = fewer
            elif wish is wishes[0]:
                self.is_tight = True
        return self._allot(holder, offered, extents)

    def _allot(self, holder: Holder | None, offered: Counter[str], extents: int) -> Leg:
        counts = placement.best_fit([Run(disk, 0, count) for disk, count in offered.items()], extents)
        taken = tuple(run for disk, _, count in counts for run in placement.best_fit(self._free[disk], count))
        for disk in {run.disk for run in taken}:
            self._free[disk] = without(self._free[disk], taken)
        if holder and self._left(holder) is not None:
            self._spent[self._owner(holder)] += per_disk(taken)
        return taken

    def _owner(self, holder: Holder) -> str | None:
        settings = self._classes.get(holder.class_name)
        return holder.class_name if settings and settings.share else None

    def _left(self, holder: Holder) -> Counter[str] | None:
        """None for what is outside the shares, as a foreign volume and a pool with no share are."""
        owner = self._owner(holder)
        if self._division is None or not (owner or holder.own):
            return None
        budget = self._division.by_class[owner] if owner else self._division.rest
        return budget.left - self._spent.setdefault(owner, Counter())

    def _as_fine_as(self, part: Part, leaving: str) -> set[str]:
        """An array goes on writing a leg's superblock in the sectors that the leg had when it was started."""
        disks = self._vg.disks
        own = disks[leaving].sector_bytes if part.is_raid and leaving in part.disks else 0
        largest = own or max((disks[uuid].sector_bytes for uuid in part.disks), default=0)
        return {uuid for uuid, disk in disks.items() if not largest or disk.sector_bytes <= largest}

    def _limits(self, holder: Holder, disks: set[str], apart: bool) -> Iterator[tuple[str, set[str]]]:
        if settings := self._classes.get(holder.class_name):
            yield f"no other disk has its class's tag {settings.disk_tag}", set(disks_of(self._vg, settings))
        for hint in {hint for volume in holder.volumes for hint in volume.hints.required}:
            if hint.key == "diskTag":
                yield f"{hint} would not hold", {d for d in disks if hint.value in self._vg.disks[d].tags}
        if apart:
            yield "a required hint to keep apart would not hold", disks - self._shunned(holder, required=True)

    def _shunned(self, holder: Holder, required: bool) -> set[str]:
        """The disks of the volumes that are to be apart from this one's, by either's hint."""
        candidates = self._holders if holder in self._hinted else self._hinted
        averse = (
            other
            for other in candidates
            if other is not holder and not other.is_going
            if any(_are_averse(one, two, required) for one in holder.volumes for two in other.volumes)
        )
        return {disk for other in averse for disk in self._disks_under(other)} - self._disks_under(holder)

    def _disks_under(self, holder: Holder) -> set[str]:
        return {run.disk for part in holder.lv.parts for leg in self.legs_of(part) for run in leg}

    def _wishes(self, holder: Holder, part: Part, leg: int, staying: Set[str]) -> Iterator[set[str]]:
        """The most pressing first. A leg that lies against its class's leg assignment lowers the total."""
        assignment = self._assignment(holder.class_name, staying)
        if 1 < len(part.legs) <= len(assignment):
            kept = Held(0, tuple(_on(runs, staying) for runs in self.legs_of(part)))
            yield set(assignment[shares_of(kept, assignment)[leg]])
        yield set(staying) - self._shunned(holder, required=False)
        yield {run.disk for run in self.legs_of(part)[leg]}

    def _assignment(self, name: str, staying: Set[str]) -> Shares:
        if name not in self._assignments and (settings := self._classes.get(name)):
            layout = layout_of(backend_of(settings).extent_layout(settings))
            disks = tuple(disk for disk in disks_of(self._vg, settings) if disk in staying)
            parts = (part for each in self._holders if each.class_name == name for part in each.lv.parts)
            held = (Held(0, tuple(_on(runs, staying) for runs in self.legs_of(part))) for part in parts)
            pool = Pool(self._vg.extent_bytes, disks, self.free, tuple(held))
            if self._division:
                pool = replace(pool, budget=self._division.by_class.get(name, self._division.rest))
            recorded = group_tags.of(self._vg).sharing.get(name)
            self._assignments[name] = share_out(pool, layout, recorded).shares
        return self._assignments.get(name, ())


def _on(runs: Leg, disks: Set[str]) -> Leg:
    return tuple(run for run in runs if run.disk in disks)


def _are_averse(one: Volume, other: Volume, required: bool) -> bool:
    return any(
        not {second.id, *second.hints.names}.isdisjoint(
            (first.hints.required if required else first.hints).values("apart")
        )
        for first, second in ((one, other), (other, one))
    )
