"""Dividing `backgroundRate` between the kernel's syncs and scrubs, and the driver's wipes, copies and moves.

The kernel knows only a ceiling for each array. So one array syncs at a time, and the others trickle. An idle
array is left with a usable rate, so that a rebuild does not crawl if the driver is gone.
"""

import threading
from collections.abc import Iterator
from typing import NamedTuple

from csi_driver.disks.holders import holders_in
from csi_driver.engine.step import Activity, Task
from csi_driver.host import targets
from csi_driver.lvm import redundancy
from csi_driver.lvm.changes import commands
from csi_driver.lvm.model import LogicalVolume, Part, VolumeGroup, device_name
from csi_driver.metadata.orders import PACED
from csi_driver.metadata.states import State
from csi_driver.node.group import Group
from csi_driver.node.inventory import Inventory
from csi_driver.node.node import Node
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


def due(inventory: Inventory, activity: Activity) -> Iterator[Task]:
    key, vg = f"group {inventory.vg.name}", inventory.vg
    if (activity.has_background_rate or PACED in vg.tags) and vg.writable and key not in activity.running:
        yield Task(key, key, blocked=key in activity.paused)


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


def run(node: Node, group: Group, _: str, stop: threading.Event) -> bool:
    """It lasts as long as the driver. If the setting was removed, it lifts the ceilings and ends."""
    rate_limit, seen, looks = group.rate_limit, None, 0
    if rate_limit.ceiling and PACED not in (vg := group.cache.require().vg).tags:
        with group.lock.held():
            commands.retag_group(vg, set(), {PACED})
    while not stop.is_set():
        inventory, looks = group.cache.last, looks + 1
        if inventory and (inventory.vg.sequence != seen or looks % IDLE_LOOKS == 0):
            arrays = _arrays(group, inventory)
            rates, own_rate = divide(rate_limit, arrays)
            rate_limit.own_rate = min(own_rate, rate_limit.own_rate) if rates else own_rate
            if rates:
                _change_one(group)
                stop.wait(0.05)  # For the calls that wait for the lock.
                continue
            if not rate_limit.ceiling and not any(each.part.sync_rate for each in arrays):
                with group.lock.held():
                    commands.retag_group(inventory.vg, {PACED}, set())
                return True
            seen = (
                None if any(each.status and each.status.is_busy for each in arrays) else inventory.vg.sequence
            )
        stop.wait(LOOK_SECONDS)
    return False


def _change_one(group: Group) -> None:
    """First those that are syncing, and of them first those that are to slow down."""
    with group.lock.held():
        arrays = _arrays(group, group.cache.require())
        rates, _ = divide(group.rate_limit, arrays)

        def urgency(each: Array) -> tuple[bool, bool]:
            return not (each.status and each.status.is_busy), 0 < each.part.sync_rate < rates[each.part.name]

        if first := min((each for each in arrays if each.part.name in rates), key=urgency, default=None):
            commands.set_sync_rate(first.lv, first.part, rates[first.part.name])
            group.cache.catch_up()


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
