"""Dividing `backgroundRate` between the kernel's syncs and scrubs, and the driver's wipes, copies and moves.

The kernel knows only a ceiling for each array. So one array syncs at a time, and the others trickle. An idle
array is left with a usable rate, so that a rebuild does not crawl if the driver is gone.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from csi_driver.disks.holders import holders_in
from csi_driver.engine import Context, Job, Periodic, Writer
from csi_driver.host import targets
from csi_driver.lvm import LogicalVolume, Part, VolumeGroup, device_name, redundancy
from csi_driver.metadata import State
from csi_driver.node import Group, Inventory
from csi_driver.node.rate_limit import RateLimit

LOOK_SECONDS = 1.0
# While the kernel has no work and the group does not change, it is asked at every so many looks.
IDLE_LOOKS = 5


class Array(NamedTuple):
    lv: LogicalVolume
    part: Part
    # None while it is inactive.
    status: targets.Raid | None
    # Whether its rate may be changed now.
    adjustable: bool = True


class Pacing(Job):
    """It lasts as long as the driver. If the setting was removed, it lifts the ceilings and ends."""

    kind = "pacing"

    def __init__(self, group: Group) -> None:
        super().__init__(f"group {group.name}")
        # The commit at which all arrays were idle and had their rates.
        self._idle_at: int | None = None
        self._looks = 0

    def run(self, context: Context) -> None:
        if context.group.rate_limit.ceiling:
            context.writer.update_group(context.vg, replace(context.inventory.tags, paced=True))
        look, sleep = partial(self._look, context), context.stop.sleep
        Periodic(f"pace the arrays of {self.id}", look, lambda: nullcontext(sleep)).run(context.node)

    def _look(self, context: Context) -> float | None:
        group, limit, inventory = context.group, context.group.rate_limit, context.group.cache.last
        if inventory is None or group.cache.is_gone or not inventory.vg.writable:
            return None
        self._looks += 1
        if inventory.vg.sequence == self._idle_at and self._looks % IDLE_LOOKS:
            return LOOK_SECONDS
        arrays = _arrays(group, inventory)
        rates, own_rate = divide(limit, arrays)
        limit.own_rate = min(own_rate, limit.own_rate) if rates else own_rate
        if rates:
            self._idle_at = None
            _change_one(context.writer, group)
            return 0.05  # For the calls that wait for the lock.
        if not limit.ceiling and not any(each.part.sync_rate for each in arrays):
            context.writer.update_group(inventory.vg, replace(inventory.tags, paced=False))
            return None
        is_busy = any(each.status and each.status.is_busy for each in arrays)
        self._idle_at = None if is_busy else inventory.vg.sequence
        return LOOK_SECONDS


def due(group: Group, inventory: Inventory) -> Iterator[Job]:
    if (group.rate_limit.ceiling or inventory.tags.paced) and inventory.vg.writable:
        yield Pacing(group)


def has_rate(lv: LogicalVolume, part: Part) -> bool:
    """LVM sets none on a pool's metadata, which is small."""
    is_array = part.is_raid and not part.segment_type.startswith("raid0")
    return is_array and part.name in (lv.name, f"{lv.name}_tdata")


def scrub_rate(rate_limit: RateLimit) -> int:
    """It cannot change while the scrub runs, so room is left for other work."""
    return (rate_limit.ceiling or 0) // 2 >> 10 << 10


def divide(rate_limit: RateLimit, arrays: list[Array]) -> tuple[dict[str, int], int]:
    """The rate for each part whose rate is to change, and what that leaves for the driver's own work."""
    ceiling = rate_limit.ceiling or 0
    busy = [each for each in arrays if each.status and each.status.is_busy]
    rates = {
        each.part.name: ceiling
        for each in arrays
        if each not in busy or not ceiling
        if each.adjustable and not rate_limit.trickle < each.part.sync_rate <= ceiling
    }
    left = ceiling - sum(each.part.sync_rate or ceiling for each in busy if not each.adjustable)
    if ceiling and (turns := sorted((each for each in busy if each.adjustable), key=_most_urgent)):
        # A sixteenth is for those that trickle, however many they are, so the first one's rate stands still.
        left = max(left - ceiling // 16, 0)
        rates |= dict.fromkeys((each.part.name for each in turns), rate_limit.trickle)
        rates[turns[0].part.name] = max(left // 2 if rate_limit.is_wanted else left, rate_limit.trickle)
        left -= rates[turns[0].part.name]
    now = {each.part.name: each.part.sync_rate for each in arrays}
    return {name: rate for name, rate in rates.items() if rate >> 10 != now[name] >> 10}, max(left, 0)


def _most_urgent(array: Array) -> tuple[bool, int, str]:
    """A leg that lacks data comes before a first sync, and then the smallest, so that most end soonest."""
    return not (array.status and array.status.rebuilding), array.lv.size_bytes, array.part.name


def _change_one(writer: Writer, group: Group) -> None:
    """First those that are syncing, and of them first those that are to slow down."""
    with group.lock.held():
        arrays = _arrays(group, group.cache.require())
        rates, _ = divide(group.rate_limit, arrays)

        def urgency(each: Array) -> tuple[bool, bool]:
            return not (each.status and each.status.is_busy), 0 < each.part.sync_rate < rates[each.part.name]

        if first := min((each for each in arrays if each.part.name in rates), key=urgency, default=None):
            writer.set_sync_rate(first.lv, first.part, rates[first.part.name])


def _arrays(group: Group, inventory: Inventory) -> list[Array]:
    vg = inventory.vg
    return [
        _array(group.rate_limit, vg, holder.lv, part)
        for holder in holders_in(inventory, group.classes)
        if not holder.is_foreign and not (holder.own and holder.own.record.state is State.BUILDING)
        for part in holder.lv.parts
        if has_rate(holder.lv, part)
    ]


def _array(rate_limit: RateLimit, vg: VolumeGroup, lv: LogicalVolume, part: Part) -> Array:
    """A change of rate reloads the array. That would end a scrub, or take a dropped leg back unasked."""
    status = targets.raid(device_name(vg.name, part.name))
    scrubbed = part.name == rate_limit.scrubbing or bool(status and status.action == "check")
    if (status and status.dropped) or not part.disks.isdisjoint(vg.missing_disks):
        state = redundancy.examine(vg, lv)
        return Array(lv, part, status, state.readable and not state.needs_refresh and not scrubbed)
    return Array(lv, part, status, not scrubbed and not vg.pvmoves)
