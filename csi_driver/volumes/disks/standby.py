"""One thread for each group that has `repairAfter`. It orders a replacement for a disk that stays missing,
and takes back one that has returned. It never names a volume to lose, or a foreign one to move."""

import logging
import threading
import time

from csi_driver.errors import HeadroomError
from csi_driver.host import targets
from csi_driver.host.devices import printable
from csi_driver.lvm import redundancy
from csi_driver.lvm.model import device_name
from csi_driver.volumes.backends.moves import steps
from csi_driver.volumes.backends.moves.holders import holders_in
from csi_driver.volumes.disks import ordering, proposing, surveying
from csi_driver.volumes.disks.matching import Matcher
from csi_driver.volumes.disks.proposing import Proposal, Refused
from csi_driver.volumes.state.group import Group
from csi_driver.volumes.state.inventory import Inventory
from csi_driver.volumes.state.store import Store
from csi_driver.volumes.state.timetable import Attempt
from csi_driver.volumes.state.upkeep import orders
from csi_driver.volumes.state.upkeep.orders import Action

log = logging.getLogger(__name__)

LOOK_SECONDS = 5.0
MAX_RETRY_SECONDS = 60.0
# A disk that has kept its legs for so long is taken back at once when it next drops them.
SETTLED_SECONDS = 3600.0


def start(store: Store, group: Group) -> None:
    threading.Thread(target=_Watcher(store, group).run, daemon=True).start()


class _Watcher:
    def __init__(self, store: Store, group: Group) -> None:
        self._store, self._group, self._timetable = store, group, store.jobs.timetable
        self._after = group.settings.repair_after or 0
        self._matcher = Matcher(store, group, group.settings.standby)
        # On the monotonic clock. A restart counts anew, since disks come late at a boot.
        self._missing_since: dict[str, float] = {}
        self._taken_back: dict[str, float] = {}
        self._said = ""

    def run(self) -> None:
        while not self._store.jobs.stopping:
            try:
                self._look()
            except Exception as error:
                self._say(f"cannot look after the disks of group {self._group.name}: {error}", error)
            time.sleep(min(LOOK_SECONDS, self._after))

    def _say(self, line: str, error: Exception) -> None:
        if line != self._said:
            self._said = line
            log.warning("%s", printable(line), exc_info=not isinstance(error, HeadroomError | OSError))

    def _look(self) -> None:
        inventory, now = self._group.cache.read(), time.monotonic()
        absent = [disk.uuid for disk in inventory.vg.disks.values() if not disk.is_here] if inventory else []
        self._missing_since = {disk: self._missing_since.get(disk, now) for disk in absent}
        if inventory is None or not inventory.vg.writable:
            return
        ordered = orders.read(inventory.vg.tags).keys()
        for disk in sorted(self._out_of_step(inventory) - ordered):
            if not redundancy.better_copies(inventory.vg, disk, set(absent)):
                self._take_back(disk)
        for disk, since in self._missing_since.items():
            if now - since >= self._after and disk not in ordered and self._group.settings.standby:
                self._replace(disk)

    def _out_of_step(self, inventory: Inventory) -> set[str]:
        """The disks that are here, and that LVM or the kernel does not use."""
        vg = inventory.vg
        found = set(vg.missing_disks)
        for holder in holders_in(inventory, self._group.classes):
            arrays = (targets.raid(device_name(vg.name, p.name)) for p in holder.lv.parts if p.is_raid)
            if not holder.is_foreign and any(array and array.dropped for array in arrays):
                for each in redundancy.examine(vg, holder.lv).parts:
                    found |= {run.disk for leg in each.dropped for run in each.part.legs[leg]}
        return {disk for disk in found if vg.disks[disk].is_here}

    def _take_back(self, disk: str) -> None:
        """Ever more seldom for a disk that keeps dropping out."""
        attempt = Attempt(f"take back the disk {disk}")
        if time.monotonic() - self._taken_back.get(disk, 0) > SETTLED_SECONDS:
            self._timetable.note_success(attempt)
        if self._timetable.may_try(attempt):
            self._timetable.note_failure(attempt)
            self._taken_back[disk] = time.monotonic()
            with ordering.alone(self._group), self._group.lock.held():
                inventory = self._group.cache.require()
                order = proposing.order_for(self._group, inventory, disk, Action.REJOIN)
                ordering.give(proposing.check(self._group, proposing.draft(self._group, inventory, order)))
            log.info("%s is back, and is brought into step with group %s", order.path, self._group.name)

    def _replace(self, disk: str) -> None:
        found = tuple((match.device, match.contents) for match in self._matcher.matches())
        attempt = Attempt(f"replace the disk {disk}", found, MAX_RETRY_SECONDS)
        if not self._timetable.may_try(attempt):
            return
        self._timetable.note_failure(attempt)
        with ordering.alone(self._group):
            try:
                proposal = self._propose(disk)
            except Refused as error:
                self._say(
                    f"no standby disk replaces the missing one of group {self._group.name}: {error}", error
                )
                return
            ordering.give(proposal)
        assert proposal.newcomer
        what = proposal.before.vg.describe([disk]), self._group.name, proposal.newcomer.match.device.path
        log.warning("%s of group %s stays missing, and is replaced with %s", *what)

    def _propose(self, disk: str) -> Proposal:
        """With the smallest standby disk that will do."""
        group, found = self._group, surveying.plan_for(self._group, self._matcher, replacing=disk)
        if found.obstacle:
            raise Refused(found.obstacle.message)
        inventory = group.cache.read(fresh=True)
        member = inventory.vg.disks.get(disk) if inventory else None
        if inventory is None or member is None or member.is_here or disk in orders.read(inventory.vg.tags):
            raise Refused("it has been dealt with meanwhile")
        reasons = [f"{match.device.path}: {reason}" for match, reason in found.refused.items()]
        for newcomer in sorted(
            found.due, key=lambda each: (not each.match.label, each.match.device.size_bytes)
        ):
            label = proposing.label_for(found.survey, newcomer)
            order = proposing.order_for(group, inventory, disk, Action.REPLACE, label)
            try:
                proposal = proposing.check(group, proposing.draft(group, inventory, order, newcomer))
            except Refused as error:
                reasons.insert(0, f"{newcomer.match.device.path}: {error}")
                continue
            if not any(isinstance(step, steps.Rebuild | steps.GiveUp) for step in proposal.plan.steps):
                raise Refused("nothing that it held can be rebuilt")
            return proposal
        raise Refused("; ".join(reasons) or "none matches")
