"""One thread for each group, which looks at its arrays. It notes the legs that fall behind, takes back the
disks that have returned, goes on with the syncs that a reboot has cut off, and calls on `standby`."""

import logging
import time

from csi_driver.disks.holders import Holder, holders_in
from csi_driver.disks.replace import submit, validate
from csi_driver.disks.replace.standby import Standby
from csi_driver.engine import Periodic, Writer
from csi_driver.errors import HeadroomError
from csi_driver.host import devices, mapper
from csi_driver.lvm import LogicalVolume, VolumeGroup, device_name, redundancy, stale_legs, superblocks, usage
from csi_driver.lvm.usage import Incomplete
from csi_driver.metadata import Action, State
from csi_driver.node import Group, Inventory, Node
from csi_driver.node.timetable import Attempt, Timetable

log = logging.getLogger(__name__)

LOOK_SECONDS = 5.0
# After a look it rests so many times as long as it has computed, since events come in bursts.
PAUSE_FACTOR = 20
# A disk that has kept its legs for so long is taken back at once when it next drops them.
SETTLED_SECONDS = 3600.0


def start(node: Node, writer: Writer, group: Group) -> None:
    pause = min(LOOK_SECONDS, group.settings.repair_after or LOOK_SECONDS)
    Periodic(
        f"look after the disks of group {group.name}",
        _Monitor(node, writer, group, pause).look,
        watch=mapper.events,  # A leg that drops out is an event, and is noted at once.
        retry_seconds=(pause, pause),
        rest_seconds=lambda spent: min(PAUSE_FACTOR * spent, pause),
    ).start(node)


class _Monitor:
    def __init__(self, node: Node, writer: Writer, group: Group, pause: float) -> None:
        self._writer, self._group, self._pause, self._due = writer, group, pause, 0.0
        # Its own, since each order that it gives ends the pauses in the node's.
        self._timetable = Timetable(lambda: None)
        self._standby = Standby(node, writer, group, self._timetable)
        self._taken_back: dict[str, float] = {}
        # The UUIDs of the inactive volumes that have been looked at since a disk last came or went.
        self._resting: set[str] = set()
        self._missing: list[str] = []
        self._numbers: list[int | None] = []
        self._said: set[str] = set()

    def look(self) -> float:
        if (now := time.monotonic()) >= self._due:
            self._due = now + self._pause
            self._look_at_all()
        elif inventory := stale.inventory if (stale := self._group.cache.stale) else self._group.cache.last:
            _out_of_step(inventory.vg, self._arrays(inventory))
        return self._due - time.monotonic()

    def _arrays(self, inventory: Inventory) -> list[Holder]:
        holders = holders_in(inventory, self._group.classes)
        return [
            each for each in holders if not each.is_foreign and any(part.is_raid for part in each.lv.parts)
        ]

    def _say(self, line: str) -> None:
        if line not in self._said:
            self._said = {line} | (self._said if len(self._said) < 64 else set())
            log.warning("%s", devices.printable(line))

    def _look_at_all(self) -> None:
        cache = self._group.cache
        # An array that is still active uses a disk from the moment that it is back.
        if cache.is_gone and not (cache.stale or devices.active_volumes(device_name(self._group.name, ""))):
            return
        inventory = cache.read()
        if stale := cache.stale:  # Its volumes that were staged before are still written to.
            _out_of_step(stale.inventory.vg, self._arrays(stale.inventory))
        if inventory is None or not inventory.vg.writable:
            return
        vg, holders = inventory.vg, self._arrays(inventory)
        ordered = {disk for disk, order in inventory.tags.orders.items() if order.action is not Action.FORGET}
        for disk in sorted((_out_of_step(vg, holders) | self._renumbered(vg, holders)) - ordered):
            try:
                self._take_back(disk)
            except validate.Refused as error:
                self._say(str(error))
        self._resume_syncs(vg, holders)
        try:
            self._standby.attend(inventory)
        except validate.Refused as error:
            self._say(f"no standby disk replaces the missing one of group {vg.name}: {error}")

    def _renumbered(self, vg: VolumeGroup, holders: list[Holder]) -> set[str]:
        """The disks that have come back as another device. An idle array has yet to drop its leg."""
        numbers = [devices.number_of(disk.path) for disk in vg.disks.values()]
        if numbers == self._numbers:
            return set()
        states = (redundancy.examine(vg, holder.lv) for holder in holders)
        found = {disk for each in states if each.readable for disk in each.unused_disks - each.dead_disks}
        if not found:
            self._numbers = numbers
        return found

    def _take_back(self, disk: str) -> None:
        """Ever more seldom for a disk that keeps dropping out."""
        attempt, group = Attempt(f"take back the disk {disk}"), self._group
        if time.monotonic() - self._taken_back.get(disk, 0) > SETTLED_SECONDS:
            self._timetable.note_success(attempt)
        if not self._timetable.may_try(attempt):
            return
        with submit.alone(group), group.lock.held():
            inventory = group.cache.require()
            given = inventory.tags.orders.get(disk)
            if disk not in inventory.vg.disks or (given and given.action is not Action.FORGET):
                return
            order = validate.order_for(group, inventory, disk, Action.REJOIN)
            proposal = validate.check(group, validate.draft(group, inventory, order))
            self._timetable.note_failure(attempt)
            self._taken_back[disk] = time.monotonic()
            submit.give(self._writer, proposal)
        log.info("%s is back, and is brought into step with group %s", order.path, group.name)

    def _resume_syncs(self, vg: VolumeGroup, holders: list[Holder]) -> None:
        """The kernel syncs only an active array, and nothing else would activate a snapshot."""
        if vg.missing_disks != self._missing:
            self._resting, self._missing = set(), vg.missing_disks
        inactive = [
            holder.own
            for holder in holders
            if holder.own and holder.own.record.state is State.READY and holder.lv.active is not None
            if holder.lv.parts[0].disks.isdisjoint(vg.missing_disks)
            if not mapper.is_live(holder.lv.device_name)
        ]
        unseen = [volume for volume in inactive if volume.lv.device_uuid not in self._resting]
        self._resting = {volume.lv.device_uuid for volume in inactive}
        for volume in (each for each in unseen if _owes_a_sync(vg, each.lv)):
            try:
                with self._group.lock.held():
                    now = self._group.cache.reread(volume.id)
                    log.info("activating %s, whose legs are not in sync", volume.id)
                    self._writer.activate(now.vg, now.lv)
            except HeadroomError as error:
                self._say(f"the sync of {volume.id} cannot go on: {error}")
                if not isinstance(error, Incomplete):
                    self._resting.discard(volume.lv.device_uuid)


def _out_of_step(vg: VolumeGroup, holders: list[Holder]) -> set[str]:
    """The disks that are here, and that LVM or the kernel does not use."""
    found = set(vg.missing_disks)
    for holder in holders:
        # This also notes the legs that are behind.
        for each in redundancy.parts_of(vg, holder.lv):
            if each.readable:
                found |= {run.disk for leg in each.dropped for run in each.part.legs[leg]}
            elif each.array and each.stale_disks and usage.in_use([v.lv for v in holder.volumes]):
                redundancy.note_use_of_stale_legs(holder.lv, each)
    return {disk for disk in found if vg.disks[disk].is_here}


def _owes_a_sync(vg: VolumeGroup, lv: LogicalVolume) -> bool:
    part = lv.parts[0]
    if any(leg for number, leg in enumerate(part.legs) if number in stale_legs.read(lv, part).legs):
        return True
    found = (superblocks.read(vg, leg) for leg in part.legs if leg)
    return not all(each and each.is_whole and each.is_array_synced for each in found)
