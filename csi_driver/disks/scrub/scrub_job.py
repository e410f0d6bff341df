"""Checking the legs of RAID volumes and pools against each other, one at a time."""

import logging
import threading
import time
from collections.abc import Iterator
from itertools import pairwise

from csi_driver.capacity.extents import per_disk
from csi_driver.disks import sync_rates
from csi_driver.disks.holders import Holder, holders_in
from csi_driver.disks.replace import planner
from csi_driver.engine.step import Activity, Task
from csi_driver.errors import HeadroomError
from csi_driver.host import mapper, targets
from csi_driver.lvm import redundancy
from csi_driver.lvm.changes import activation, commands
from csi_driver.lvm.model import LogicalVolume, Part, VolumeGroup, device_name
from csi_driver.metadata import orders, scrub_tags
from csi_driver.metadata.states import State
from csi_driver.node.group import Group
from csi_driver.node.inventory import Inventory
from csi_driver.node.node import Node
from csi_driver.waiting import wait_for

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.5
# While every volume that is due has to wait, as for a sync or for the work on a disk.
WAIT_SECONDS = 5.0
RETRY_SECONDS = 600.0
# A pass that ends with more than so many looks' worth to go, at its best recent speed, was cut off.
_LOOKS_OF_SLACK = 8
_RECENT_LOOKS = 120
# The kernel reports its progress in steps of up to a sixteenth.
_LAG_PERCENT = 7
_SLACK_SECTORS = 1 << 16


class _CutOff(Exception):
    """The pass has no result, and starts again later."""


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


def wanted(group: Group, inventory: Inventory) -> list[Holder]:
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


def due(inventory: Inventory, activity: Activity) -> Iterator[Task]:
    key = f"the volumes of group {inventory.vg.name}"
    if activity.to_scrub and inventory.vg.writable and key not in activity.running:
        yield Task(key, key, blocked=key in activity.paused)


def run(node: Node, group: Group, _: str, stop: threading.Event) -> bool:
    # When each last failed. It then lets the others go first.
    failed: dict[str, float] = {}
    while not stop.is_set():
        announced, inventory = node.jobs.watch(), group.cache.require()
        if not (holders := wanted(group, inventory)):
            return True
        tags = inventory.vg.tags
        disk_work = (
            orders.read(tags) and not orders.stuck_tags(tags) and planner.plan(inventory, group.classes).steps
        )
        if disk_work or not any(_scrub(group, holder, stop, failed) for holder in holders):
            wait_for(announced, WAIT_SECONDS)
    return False


def _scrub(group: Group, holder: Holder, stop: threading.Event, failed: dict[str, float]) -> bool:
    """False if it cannot be done now."""
    name, asked = holder.lv.name, scrub_tags.read(holder.lv.tags).asked
    if not asked and name in failed and time.monotonic() - failed[name] < RETRY_SECONDS:
        return False
    parts = [part.name for part in holder.lv.parts if _is_redundant(part.segment_type)]
    try:
        mismatches = 0
        for part in parts:
            if asked == scrub_tags.REPAIR:
                _pass(group, name, part, scrub_tags.REPAIR, stop)
            differing = _pass(group, name, part, scrub_tags.CHECK, stop)
            if differing and _needs_mending(holder.lv) and not part.endswith("_tmeta"):
                log.warning("a growth has left the legs of %s unequal, so they are repaired", holder.name)
                _pass(group, name, part, scrub_tags.REPAIR, stop)
                differing = _pass(group, name, part, scrub_tags.CHECK, stop)
            mismatches += differing
    except _CutOff:
        return False
    except HeadroomError as error:
        log.warning("cannot scrub %s: %s", holder.name, error)
        failed[name] = time.monotonic()
        with group.lock.held():
            if lv := group.cache.require().vg.volumes.get(name):
                _note(lv, scrub_tags.read(lv.tags)._replace(asked=""))
        return False
    finally:
        group.rate_limit.scrubbing = ""
    with group.lock.held():
        if lv := group.cache.require().vg.volumes.get(name):
            # A repair that was asked for during a check is still to be done.
            now = scrub_tags.read(lv.tags).asked
            result = scrub_tags.Scrub(
                now if now == scrub_tags.REPAIR != asked else "", int(time.time()), mismatches
            )
            old, new = scrub_tags.tags_in(lv.tags), result.tags()
            if scrub_tags.is_unconfirmed(holder.lv) and (_needs_mending(holder.lv) or not mismatches):
                old, new = (
                    old | scrub_tags.agreed_tags(lv.tags),
                    new | {scrub_tags.agreed_tag(holder.lv.size_bytes)},
                )
            commands.retag(lv, old, new)
    level = logging.WARNING if mismatches else logging.INFO
    log.log(level, "the scrub of %s found %d sectors in which its legs differ", holder.name, mismatches)
    return True


def read_all(group: Group, name: str, part: str, stop: threading.Event) -> None:
    """One pass for its side effect: the kernel rewrites each sector that a disk cannot read."""
    try:
        _pass(group, name, part, scrub_tags.CHECK, stop)
    except _CutOff:
        log.warning("the scrub of %s did not reach its end", part)
    finally:
        group.rate_limit.scrubbing = ""


def ask(lv: LogicalVolume, action: str) -> None:
    """From any process. It leaves the result alone, which the driver may be writing."""
    asked = scrub_tags.read(lv.tags).asked
    if asked != scrub_tags.REPAIR:
        commands.retag(lv, scrub_tags.Scrub(asked).tags(), scrub_tags.Scrub(action).tags())


def _note(lv: LogicalVolume, scrub: scrub_tags.Scrub) -> None:
    commands.retag(lv, scrub_tags.tags_in(lv.tags), scrub.tags())


def _pass(group: Group, name: str, part: str, action: str, stop: threading.Event) -> int:
    """The sectors that differed. The kernel does not tell a pass that ended from one that was cut off, as it
    is when the array is suspended. So a pass counts only if no cause for that was seen, if it was near its
    end at the last look, and if each leg was read in full."""
    with group.lock.held():
        unread = _start(group, name, part, action)
        shape = _shape(group.cache.require(), name, part)
    percents: list[float] = []
    while (array := targets.raid(device_name(group.name, part))) and array.action == action:
        percents = [*percents[-_RECENT_LOOKS:], array.sync_percent]
        if stop.wait(LOOK_SECONDS) or (group.cache.last and _shape(group.cache.last, name, part) != shape):
            raise _CutOff
    with group.lock.held():
        changed = _shape(group.cache.require(), name, part) != shape
    fastest = max((later - earlier for earlier, later in pairwise(percents)), default=100)
    early = bool(percents) and 100 - percents[-1] > max(_LOOKS_OF_SLACK * fastest, 2 * _LAG_PERCENT)
    short = any((mapper.sectors_read(leg) or 0) < count for leg, count in unread.items())
    if not array or set(array.legs) != {"A"} or changed or early or short:
        raise _CutOff
    return array.mismatches


def _leg_sectors(vg: VolumeGroup, part: Part) -> int:
    return per_disk(part.legs[0][1:]).total() * vg.extent_bytes // 512


def _counts_at_the_end(vg: VolumeGroup, part: Part, array: targets.Raid) -> dict[str, int]:
    """By each leg's device, what its count of sectors read must reach."""
    rest = max(0.0, 100 - _LAG_PERCENT - array.sync_percent) / 100 if array.is_busy else 1
    legs = (device_name(vg.name, f"{part.name}_rimage_{number}") for number in range(len(part.legs)))
    counts = {leg: mapper.sectors_read(leg) for leg in legs}
    # What a parity array has in its cache is not read again.
    slack = _SLACK_SECTORS * (array.is_busy + part.has_parity)
    to_read = int(min(_leg_sectors(vg, part), array.sectors) * rest) - slack
    return {leg: count + to_read for leg, count in counts.items() if count is not None}


def _start(group: Group, name: str, part_name: str, action: str) -> dict[str, int]:
    """A pass that the kernel is still at from before a restart is left to go on. See `_counts_at_the_end`."""
    vg = group.cache.require().vg
    if (lv := vg.volumes.get(name)) is None:
        raise _CutOff
    state = redundancy.examine(vg, lv)
    if not state.active and not any(each.missing for each in state.parts):
        activation.activate(vg, lv)
        state = redundancy.examine(vg, lv)
    if any(each.missing or each.dropped for each in state.parts):
        _note(lv, scrub_tags.read(lv.tags)._replace(asked=""))
        raise _CutOff
    ((part, array),) = ((each.part, each.array) for each in state.parts if each.part.name == part_name)
    if array is None or array.syncing:
        raise _CutOff
    group.rate_limit.scrubbing = part_name
    if array.is_busy and array.action != action:
        raise _CutOff
    if not array.is_busy and array.sectors < _leg_sectors(vg, part) and sync_rates.has_rate(lv, part):
        # It grew while a leg was catching up, and the kernel would stop at its old size.
        commands.reload_array(lv, part.name)
        array = targets.raid(device_name(vg.name, part.name)) or array
    counts = _counts_at_the_end(vg, part, array)
    if not array.is_busy:
        if (
            sync_rates.has_rate(lv, part)
            and (rate := sync_rates.scrub_rate(group.rate_limit))
            and rate != part.sync_rate
        ):
            commands.set_sync_rate(lv, part, rate)
        commands.start_scrub(lv, part, action)
    return counts


def _shape(inventory: Inventory, name: str, part: str) -> object:
    """What LVM reloads an array for."""
    lv = inventory.vg.volumes.get(name)
    snapshots = {each.name for each in inventory.vg.volumes.values() if each.origin == name}
    return lv and ([each for each in lv.parts if each.name == part], snapshots)
