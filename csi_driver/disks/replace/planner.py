"""From a group and its orders to the steps that remain. It is pure, and can be made anew after any step.

Legs on missing disks are rebuilt first, and those disks are given up last, so that one that returns meanwhile
can still help. LVM moves nothing before that. Then the disks that are here are emptied, wiped and taken out.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from csi_driver.capacity import Leg, merged, per_disk, within, without
from csi_driver.classes.thin import own_pools
from csi_driver.disks.holders import Holder, holders_in
from csi_driver.disks.replace import opening, outcome
from csi_driver.disks.replace.arrays import Observed
from csi_driver.disks.replace.disk_steps import AddDisk, Finish, Rejoin, RemoveDisk, TagDisk, WipeDisk
from csi_driver.disks.replace.missing import AwaitRemoval, Discard, DropMissingLegs, RemoveMissingDisks
from csi_driver.disks.replace.move import Move
from csi_driver.disks.replace.opening import Blocker
from csi_driver.disks.replace.rebuild import AwaitSync, Rebuild
from csi_driver.disks.replace.room import NoPlace, Room
from csi_driver.disks.replace.step import DiskStep
from csi_driver.engine import ready_among
from csi_driver.lvm import LogicalVolume, Part, VolumeGroup, redundancy
from csi_driver.metadata import Action, Order, orders
from csi_driver.node import Classes, Inventory, Projection, derived
from csi_driver.volumes import volume_names

_NOTHING_OBSERVED = Observed()
SPARE = "LVM's spare for pool metadata"


@dataclass(frozen=True)
class Plan:
    steps: tuple[DiskStep, ...]
    # Those that wait for no other step.
    ready: tuple[DiskStep, ...]
    left: tuple[Blocker, ...]
    # The group once all steps are done.
    after: VolumeGroup
    # Why nothing can be allocated until more steps are done.
    obstacle: str | None = None
    # It lasts no longer than a command, a wipe or a copy, so that a call does well to wait.
    obstacle_is_brief: bool = False


def plan(inventory: Inventory, classes: Classes, observed: Observed = _NOTHING_OBSERVED) -> Plan:
    if inventory.vg.placeholder:
        inventory = Inventory(outcome.without_placeholder(inventory.vg), inventory)
    first = _Planner(inventory, classes, observed, count_pending_space=False).plan()
    if not any(each.refuses for each in first.left):
        return first
    second = _Planner(inventory, classes, observed, count_pending_space=True).plan()
    return first if any(each.refuses for each in second.left) else second


@derived
def project(inventory: Inventory, classes: Classes) -> Projection:
    whole = plan(inventory, classes)
    is_brief = whole.obstacle_is_brief and not inventory.tags.stuck
    return Projection(Inventory(whole.after, inventory), whole.obstacle, is_brief)


class _Planner:
    def __init__(
        self, inventory: Inventory, classes: Classes, observed: Observed, count_pending_space: bool
    ) -> None:
        """With `count_pending_space`, it also counts on the space that wipes and copies will give back."""
        self.inventory, self.observed, self.count_pending_space = inventory, observed, count_pending_space
        self.vg = vg = inventory.vg
        self.tags = inventory.tags
        self.left: list[Blocker] = []
        self.opening = list(opening.first_steps(vg, self.left))
        dormant = {step.order.disk for step in self.opening if isinstance(step, AddDisk | Finish)}
        rejoining = {step.order.disk for step in self.opening if isinstance(step, Rejoin)}
        self.orders = {disk: each for disk, each in self.tags.leaving.items() if disk not in dormant}
        self.missing = {d for d in vg.missing_disks if not (d in rejoining and vg.disks[d].is_here)}
        self.absent = {disk for disk in self.missing if not vg.disks[disk].is_here}
        self.to_forget = self.missing & self.orders.keys()
        self.to_drain = (self.orders.keys() & vg.disks.keys()) - self.missing
        self.staying = vg.disks.keys() - self.missing - self.to_drain
        self.tagged = outcome.with_inherited_tags(vg, self.orders.values())
        self.holders = sorted(holders_in(inventory, classes), key=_hardest_first)
        self.room = Room(Inventory(self.tagged, inventory), classes, self.holders, self._free())
        self.removals: list[Discard | AwaitRemoval] = []
        self.held_up = False
        self.spare = Part(SPARE, "linear", (vg.spare,))

    def _free(self) -> Leg:
        # A pvmove that was cut off is undone, and then made again.
        free = [run for disk in self.staying for run in self.vg.disks[disk].free]
        free += [run for move in self.vg.pvmoves if move.source[0].disk in self.orders for run in move.target]
        if self.count_pending_space:
            free += [run for holder in self.holders if holder.is_going for run in holder.runs]
        else:
            free = list(without(free, self.tags.unwiped))
        return merged(run for run in without(free, self.tags.reuse) if run.disk in self.staying)

    def plan(self) -> Plan:
        kept = [holder for holder in self.holders if self._is_kept(holder)]
        # A disk that has to stay may yet return, and its legs are then of use again.
        self.held_up = bool(self._stuck_on() & self.to_forget) and all(
            self.orders[disk].action is Action.FORGET for disk in self.to_forget
        )
        vacate = {} if self.held_up else self._vacating(kept)
        rebuilds = list(self._rebuilds(kept, vacate))
        moves = list(self._moves(kept))
        syncs = [AwaitSync(part) for part in sorted(self.tags.rebuilding)]
        steps: list[DiskStep] = [*syncs, *self.removals, *(it for it in rebuilds if not it.awaits_drop)]
        if vacate:
            steps += [DropMissingLegs(vacate), *(it for it in rebuilds if it.awaits_drop)]
        steps += self._giving_up()
        whole = not self.missing or any(isinstance(step, RemoveMissingDisks) for step in steps)
        if whole:
            steps += [*self._tagging(), *self._wipes_where_disks_stay(), *moves, *self._taking_out()]
        steps += self._finishing(steps)
        # Nothing else is done until the disks that have returned are in step.
        rejoins = any(isinstance(step, Rejoin) for step in self.opening)
        ready = (*self.opening, *(() if rejoins else ready_among(steps, self.inventory)))
        steps = [*self.opening, *steps]
        removed = [step.lv for step in self.removals if isinstance(step, Discard)]
        removed += [holder.lv for holder in self.holders if holder.is_going and self.count_pending_space]
        wiped = [run for step in self._wipes_where_disks_stay() for run in step.runs]
        after = outcome.after(self.tagged, self.orders.keys(), self.room, removed, moves, self.spare, wiped)
        left = tuple(map(self._with_claim, self.left))
        return Plan(tuple(steps), ready, left, after, *self._obstacle(steps))

    # What becomes of each volume.

    def _is_kept(self, holder: Holder) -> bool:
        """Whether its legs are to be rebuilt or moved. Else this notes what is to happen to it."""
        lv, disks = holder.lv, {run.disk for run in holder.runs}
        on_forgotten, concerned = bool(disks & self.to_forget), disks & self.orders.keys()
        if holder.own and holder.own.record.serves == holder.own.id:  # It has what was left unwiped.
            self.removals.append(AwaitRemoval(lv))
            return False
        if not concerned and all(leg for part in lv.parts if part.is_raid for leg in part.legs):
            return False
        if holder.is_going or holder.is_remnant:
            if holder.is_remnant or (on_forgotten and holder.own and not holder.own.record.serves):
                self._discard(holder, lost=False)
            elif concerned:
                self.removals.append(AwaitRemoval(lv))
        elif not self._is_readable(lv, self.missing):
            if on_forgotten and self._is_readable(lv, self.absent):
                self._block(holder, "it needs a disk that is back: see `headroom rejoin`")
            elif on_forgotten and lv.name in self.observed.stale:
                self._block(holder, "the leg that is left is stale: see `headroom rejoin --stale`")
            elif on_forgotten:
                self._discard(holder, lost=True)
            elif concerned and not disks & self.missing:
                return self._may_move(holder)
            elif concerned:
                self._block(holder, "it has no copy left while a disk is missing")
        else:
            return self._may_move(holder) if concerned else not holder.is_foreign or self._is_named(holder)
        return False

    def _block(self, holder: Holder, reason: str, refuses: bool = False, option: str = "") -> None:
        self.left.append(Blocker(holder.name, reason, holder.lv.name, refuses, option))

    def _with_claim(self, blocker: Blocker) -> Blocker:
        volume = self.inventory.volumes.get(blocker.name)
        return replace(blocker, claim=volume_names.claim_of(volume)) if volume else blocker

    def _is_readable(self, lv: LogicalVolume, missing: set[str]) -> bool:
        return lv.name not in self.observed.unreadable and all(
            redundancy.survives(part.segment_type, len(part.legs), _lost_legs(part, missing))
            for part in lv.parts
        )

    def _is_named(self, holder: Holder) -> bool:
        return any(orders.key_of(holder.lv) in order.move for order in self.orders.values())

    def _may_move(self, holder: Holder) -> bool:
        if holder.is_foreign and not self._is_named(holder):
            reason = f"it is not Headroom's. To include it, add --move {holder.name}"
            self._block(holder, reason, option="move")
            return False
        return True

    def _discard(self, holder: Holder, lost: bool) -> None:
        lv, ours = holder.lv, {volume.lv.name: volume for volume in self.inventory.volumes.values()}
        disks = self.to_forget & {run.disk for run in holder.runs}
        allowed = {key for disk in disks for key in self.orders[disk].lose}
        at_stake = [*holder.dependents, *[lv] * (lost and not (lv.is_thin_pool and own_pools.is_ours(lv)))]
        unnamed = [
            ours[each.name].id if each.name in ours else each.name
            for each in at_stake
            if orders.key_of(each) not in allowed
            if not (each.name in ours and (ours[each.name].record.deleted or ours[each.name].record.serves))
        ]
        for name in unnamed:
            reason = f"it has no copy left. To remove it, add --lose {name}"
            self.left.append(Blocker(name, reason, lv.name, option="lose"))
        if not unnamed:
            self.removals.append(Discard(lv, holder.dependents, lost))

    # Missing disks.

    def _vacating(self, kept: list[Holder]) -> dict[str, Leg]:
        """The legs that are not simply rebuilt: those that are to stay vacant, and those that lie on other
        disks too. LVM builds a new leg before it frees the old, and so would need room for that part twice.
        It vacates every leg on any missing disk at once, so this is only for when all of them may go."""
        names = {holder.lv.name for holder in kept} | {step.lv.name for step in self.removals}
        at_risk = any(
            holder.lv.name not in names
            and any(part.is_raid or part.segment_type == "mirror" for part in holder.lv.parts)
            and any(run.disk in self.missing for run in (*holder.runs, *holder.lv.inner_runs))
            for holder in self.holders
        )
        snapshots = any(lv.is_classic_snapshot for lv in self.inventory.foreign())
        if not self._may_give_up or at_risk or snapshots:
            return {}
        return {
            f"{part.name}/{number}": tuple(run for run in leg if run.disk not in self.to_forget)
            for holder in kept
            for part in holder.lv.parts
            for number, leg in enumerate(part.legs)
            if (disks := {run.disk for run in leg}) & self.to_forget
            if disks - self.to_forget or all(self.orders[disk].action is Action.FORGET for disk in disks)
        }

    def _rebuilds(self, kept: list[Holder], vacate: Mapping[str, Leg]) -> Iterator[Rebuild]:
        """First the legs that an order is about, then those that have been vacant since an earlier one."""
        lost = [
            (holder, part, number)
            for holder in kept
            for part in holder.lv.parts
            for number, leg in enumerate(part.legs)
            if part.is_raid and redundancy.is_missing(leg, self.to_forget)
        ]
        reusing = {name.partition("/")[0] for name in self.tags.reuse.values()}
        lost.sort(key=lambda each: not (each[1].legs[each[2]] or each[1].name in reusing))
        for holder, part, number in lost:
            if step := self._rebuild(holder, part, number, vacate):
                yield step

    def _rebuild(self, holder: Holder, part: Part, number: int, vacate: Mapping[str, Leg]) -> Rebuild | None:
        leg, key = part.legs[number], f"{part.name}/{number}"
        own = [self.orders[disk] for disk in sorted({run.disk for run in leg} & self.to_forget)]
        if own and all(order.action is Action.FORGET for order in own):
            if key not in vacate and not self.held_up:
                reason = "its leg can be given up only once the other volumes and disks are dealt with"
                self._block(holder, reason)
            self.room.legs_of(part)[number] = ()
            return None
        # LVM chooses which of the lost legs it rebuilds, so any order's new disk will do.
        others = (order for order in self.orders.values() if order.disk not in self.to_drain)
        usable = [order for order in (*own, *others) if order.action is not Action.FORGET]
        reused = self._reusable(part, number, vacate.get(key, ()))
        reasons = []
        for order in usable:
            try:
                more = _leg_extents(part) - per_disk(reused).total()
                target = (*self.room.take(holder, part, number, more, order, self.staying), *reused)
            except NoPlace as error:
                reasons.append(str(error))
            else:
                self.room.legs_of(part)[number] = target
                return Rebuild(holder.lv, part, number, target, awaits_drop=key in vacate)
        if reasons and (own or not self._some_stay_vacant()):
            self._block(holder, reasons[0], refuses=True)
        return None

    def _reusable(self, part: Part, number: int, to_be_freed: Leg) -> Leg:
        """What a lost leg of this part had on the disks that stay."""
        if to_be_freed:
            return tuple(run for run in to_be_freed if run.disk in self.staying)
        others = {run.disk for n, leg in enumerate(self.room.legs_of(part)) if n != number for run in leg}
        for key in sorted({key for key in self.tags.reuse.values() if key.partition("/")[0] == part.name}):
            free = (run for disk in self.staying - others for run in self.vg.disks[disk].free)
            if runs := within((run for run, each in self.tags.reuse.items() if each == key), free):
                return runs
        return ()

    def _some_stay_vacant(self) -> bool:
        former = (each for each in self.tags.former.values() if each.disk not in self.orders)
        actions = [*(each.action for each in former), *(order.action for order in self.orders.values())]
        return Action.FORGET in actions

    @property
    def _may_give_up(self) -> bool:
        """LVM gives up all missing disks at once, even those that are back."""
        return self.missing == self.to_forget == self.absent

    def _giving_up(self) -> list[DiskStep]:
        for disk in sorted(self.missing - self.to_forget) if self.orders else ():
            there = self.vg.disks[disk]
            way = "is back, and needs `headroom rejoin`" if there.is_here else "is missing too"
            self.left.append(Blocker(there.name, f"this disk {way}", refuses=bool(self.to_drain)))
        stuck = self._stuck_on() & self.to_forget or not self._may_give_up
        return [RemoveMissingDisks(tuple(sorted(self.to_forget)))] if self.to_forget and not stuck else []

    def _stuck_on(self) -> set[str]:
        holders = {each.holder for each in self.left}
        disks = {run.disk for each in self.holders if each.lv.name in holders for run in each.runs}
        return disks | ({run.disk for run in self.vg.spare} if SPARE in holders else set())

    # Disks that are here.

    def _moves(self, kept: list[Holder]) -> Iterator[Move | Rebuild]:
        parts: list[tuple[Holder | None, Part]] = [(each, part) for each in kept for part in each.lv.parts]
        if self.to_forget.isdisjoint(run.disk for run in self.vg.spare):
            parts.append((None, self.spare))
        for holder, part in parts:
            for number in range(len(part.legs)):
                for disk in sorted(self.to_drain & {run.disk for run in self.room.legs_of(part)[number]}):
                    try:
                        yield self._move(holder, part, number, self.orders[disk])
                    except NoPlace as error:
                        name, lv = (holder.name, holder.lv.name) if holder else (SPARE, SPARE)
                        self.left.append(Blocker(name, str(error), lv, refuses=True))

    def _move(self, holder: Holder | None, part: Part, number: int, order: Order) -> Move | Rebuild:
        legs = self.room.legs_of(part)
        dropped = {leg for name, leg in self.observed.failing if name == part.name}
        lost = _lost_legs(part, self.missing) | dropped
        # LVM puts a new leg on no disk that has part of the old one.
        untouched = all(run.disk == order.disk for run in legs[number])
        has_failed = number in lost and redundancy.survives(part.segment_type, len(legs), lost)
        if holder and untouched and has_failed:
            legs[number] = self.room.take(holder, part, number, _leg_extents(part), order, self.staying)
            return Rebuild(holder.lv, part, number, legs[number], failing=order.disk)
        source = tuple(run for run in legs[number] if run.disk == order.disk)
        target = self.room.take(holder, part, number, per_disk(source).total(), order, self.staying)
        legs[number] = outcome.moved(legs[number], order.disk, target)
        return Move(holder.lv if holder else None, part, number, target, source)

    def _tagging(self) -> Iterator[TagDisk]:
        for disk in sorted(self.staying):
            if tags := self.tagged.disks[disk].tags - self.vg.disks[disk].tags:
                yield TagDisk(disk, tags)

    def _taking_out(self) -> Iterator[DiskStep]:
        ours = [run for each in self.holders if not (each.is_foreign or each.is_going) for run in each.runs]
        stuck = {each.holder for each in self.left}
        staying = [run for each in self.holders if each.lv.name in stuck for run in each.runs]
        for disk in sorted(self.to_drain):
            listed = merged(run for run in self.tags.unwiped if run.disk == disk)
            unlisted = without((run for run in ours if run.disk == disk), listed)
            if runs := merged(without((*listed, *unlisted), staying)):
                yield WipeDisk(disk, runs)
            if disk not in self._stuck_on():
                yield RemoveDisk(self.orders[disk])

    def _wipes_where_disks_stay(self) -> Iterator[WipeDisk]:
        for disk in (self.vg.disks[uuid] for uuid in sorted(self.staying)):
            runs = without(within(disk.free, self.tags.unwiped), self.tags.reuse)
            if runs and disk.allocatable:
                yield WipeDisk(disk.uuid, runs)

    def _finishing(self, steps: list[DiskStep]) -> list[DiskStep]:
        out = {step.order.disk for step in steps if isinstance(step, RemoveDisk)}
        out |= {disk for step in steps if isinstance(step, RemoveMissingDisks) for disk in step.disks}
        if any(each.refuses for each in self.left) or (self.missing and not self.missing <= out):
            return []
        return [Finish(it) for disk, it in self.orders.items() if disk in out or disk not in self.vg.disks]

    def _obstacle(self, steps: list[DiskStep]) -> tuple[str | None, bool]:
        """And whether it is brief."""
        if refusal := next((each for each in self.left if each.refuses), None):
            return f"the work on its disks cannot go on: {self._with_claim(refusal)}", False
        if self.count_pending_space:
            return "the work on its disks waits for the space that a wipe or a copy will give back", True
        if self.room.is_tight:  # With one more volume, the next plan might not find this way.
            return "a disk is being drained onto others that have little room", False
        if any(isinstance(step, AddDisk) for step in steps):
            return "a new disk has yet to join it", True
        if any(isinstance(step, Rebuild) for step in steps):
            return "its legs are being rebuilt", False
        if any(self._wipes_where_disks_stay()):
            return "some free extents are yet to be wiped", True
        return None, False


def _hardest_first(holder: Holder) -> tuple[bool, int, int, str]:
    legs = max(len(part.legs) for part in holder.lv.parts)
    return holder.is_foreign, -legs, -holder.lv.size_bytes, holder.lv.name


def _lost_legs(part: Part, missing: set[str]) -> set[int]:
    return {n for n, leg in enumerate(part.legs) if redundancy.is_missing(leg, missing)}


def _leg_extents(part: Part) -> int:
    return max(per_disk(leg).total() for leg in part.legs)
