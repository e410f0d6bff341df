"""Checking the legs of RAID volumes and pools against each other, one at a time."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from csi_driver.disks import leg_check
from csi_driver.disks.holders import Holder, holders_in
from csi_driver.disks.replace import planner
from csi_driver.engine import Context, Job, Rest, Step, Writer, carry_out
from csi_driver.errors import HeadroomError
from csi_driver.host import targets
from csi_driver.lvm import LogicalVolume, VolumeGroup, device_name, redundancy
from csi_driver.metadata import State, scrub_tags
from csi_driver.metadata.scrub_tags import CHECK, REPAIR, Scrub
from csi_driver.node import Attempt, Group, Inventory, Pending
from csi_driver.node.pace import Urgency

log = logging.getLogger(__name__)

# While every volume that is due has to wait, as for a sync or for the work on a disk.
WAIT_SECONDS = 5.0


@dataclass(frozen=True)
class ScrubVolume(Step):
    holder: Holder

    def describe(self, inventory: Inventory) -> str:
        return f"scrub {self.holder.name}"

    def bytes_left(self, inventory: Inventory) -> int:
        lv = inventory.vg.volumes[self.holder.lv.name]
        return round(lv.size_bytes * (1 - (percent_done(inventory.vg, lv) or 0) / 100))

    def attempt(self, inventory: Inventory) -> Attempt:
        lv = self.holder.lv
        return Attempt(
            f"scrub {lv.full_name}", scrub_tags.read(lv.tags).asked, first_pause_seconds=WAIT_SECONDS
        )

    def run(self, context: Context) -> Rest:
        return partial(self._scrub, replace(context, planned_from=None))

    def _scrub(self, context: Context) -> None:
        before, asked = self.holder.lv, scrub_tags.read(self.holder.lv.tags).asked
        try:
            mismatches = self._compare(context, asked)
        except leg_check.CutOff:
            raise
        except HeadroomError:
            with context.group.lock.held():
                if not context.stop.is_set() and (lv := context.vg.volumes.get(before.name)):
                    context.writer.update_scrub(lv, scrub_tags.read(lv.tags)._replace(asked=""))
            raise
        with context.group.lock.held():
            if lv := context.vg.volumes.get(before.name):
                # A repair that was asked for during a check is still to be done.
                now = scrub_tags.read(lv.tags).asked
                result = Scrub(now if now == REPAIR != asked else "", int(time.time()), mismatches)
                agree = scrub_tags.is_unconfirmed(before) and (_needs_mending(before) or not mismatches)
                context.writer.update_scrub(lv, result, before.size_bytes if agree else 0)
        level, name = logging.WARNING if mismatches else logging.INFO, self.holder.name
        log.log(level, "the scrub of %s found %d sectors in which its legs differ", name, mismatches)

    def _compare(self, context: Context, asked: str) -> int:
        lv, name, mismatches = self.holder.lv, self.holder.name, 0
        urgency = Urgency.URGENT if _needs_mending(lv) else Urgency.CHORE
        with leg_check.passes(context, lv.name, urgency) as make_pass:
            for part in (part.name for part in lv.parts if _is_redundant(part.segment_type)):
                if asked == REPAIR:
                    make_pass(part, REPAIR)
                differing = make_pass(part, CHECK)
                if differing and _needs_mending(lv) and not part.endswith("_tmeta"):
                    log.warning("old bytes have left the legs of %s unequal, so they are repaired", name)
                    make_pass(part, REPAIR)
                    differing = make_pass(part, CHECK)
                mismatches += differing
        return mismatches


class Scrubs(Job):
    """It scrubs one volume, and is then planned again, so that one that was asked for meanwhile is next."""

    kind = "scrub"

    @property
    def look_seconds(self) -> float:
        return WAIT_SECONDS

    def run(self, context: Context) -> None:
        inventory, group = context.inventory, context.group
        if not (holders := _wanted(group, inventory)):
            return
        if (
            inventory.tags.orders
            and not inventory.tags.stuck
            and planner.plan(inventory, group.classes).steps
        ):
            raise Pending("the work on the disks comes first")
        steps = map(ScrubVolume, holders)
        if all(outcome.error for outcome in carry_out(context, lambda _: steps)):
            raise Pending("each volume that is due has to wait")


def due(group: Group, inventory: Inventory) -> Iterator[Job]:
    if inventory.vg.writable and _wanted(group, inventory):
        yield Scrubs(f"the volumes of group {group.name}")


def ask(writer: Writer, lv: LogicalVolume, action: str) -> None:
    """From any process. It leaves the result alone, which the driver may be writing."""
    if (scrub := scrub_tags.read(lv.tags)).asked != REPAIR:
        writer.update_scrub(lv, scrub._replace(asked=action))


def candidates(group: Group, inventory: Inventory) -> list[Holder]:
    """Ours that are whole and have legs to compare."""
    return [
        holder
        for holder in holders_in(inventory, group.classes)
        if not holder.is_foreign and (holder.own is None or holder.own.record.state is State.READY)
        if any(_is_redundant(part.segment_type) for part in holder.lv.parts)
    ]


def _is_redundant(segment_type: str) -> bool:
    return redundancy.survives(segment_type, 2, {0})


def _wanted(group: Group, inventory: Inventory) -> list[Holder]:
    """Those that were asked for, and then those that have waited longest."""
    every, found = group.settings.scrub_every, []
    volumes = inventory.vg.volumes.values()
    if not every and all(scrub_tags.ASKING.isdisjoint(lv.tags) and not _needs_mending(lv) for lv in volumes):
        return []  # Each pass of the loop comes here.
    for holder in candidates(group, inventory):
        scrub = scrub_tags.read(holder.lv.tags)
        last = scrub.ended or holder.lv.created
        # A time that lies ahead was noted by a wrong clock.
        if scrub.asked or _needs_mending(holder.lv) or (every and abs(time.time() - last) >= every):
            found.append(((not scrub.asked, last), holder))
    return [holder for _, holder in sorted(found, key=lambda pair: pair[0])]


def _needs_mending(lv: LogicalVolume) -> bool:
    """A mirror whose legs differed before it grew is left to the operator, as either may be the right one."""
    is_open_to_it = lv.active is not None and scrub_tags.is_unconfirmed(lv)
    return is_open_to_it and (scrub_tags.has_parity(lv) or not scrub_tags.read(lv.tags).mismatches)


def percent_done(vg: VolumeGroup, lv: LogicalVolume) -> float | None:
    """None unless a scrub of the volume, or of its pool, is running."""
    for part in vg.holder_of(lv).parts:
        array = targets.raid(device_name(vg.name, part.name)) if part.is_raid else None
        if array and array.action == "check":
            return array.sync_percent
    return None
