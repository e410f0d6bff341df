"""Ordering a replacement for a disk that stays missing, in a group that has `repairAfter`. It never names a
volume to lose, or a foreign one to move."""

import logging
import time

from csi_driver.disks.discovery import scan
from csi_driver.disks.discovery.matcher import Matcher
from csi_driver.disks.replace import submit, validate
from csi_driver.disks.replace.missing import RemoveMissingDisks
from csi_driver.disks.replace.rebuild import Rebuild
from csi_driver.disks.replace.validate import Proposal, Refused
from csi_driver.engine import Writer
from csi_driver.host import state
from csi_driver.metadata import Action
from csi_driver.node import Group, Inventory, Node
from csi_driver.node.timetable import Attempt, Timetable

log = logging.getLogger(__name__)

MAX_RETRY_SECONDS = 60.0
# Disks can come late at a boot. They are given so long, unless `repairAfter` is shorter.
BOOT_SECONDS = 600.0


class Standby:
    def __init__(self, node: Node, writer: Writer, group: Group, timetable: Timetable) -> None:
        self._writer, self._group, self._timetable = writer, group, timetable
        self._matcher = Matcher(node, group, group.settings.standby)
        # By disk, in seconds since 1970.
        self._missing_since: dict[str, float] = {}

    def attend(self, inventory: Inventory) -> None:
        vg, settings, now = inventory.vg, self._group.settings, time.time()
        name = f"missing/{vg.uuid}.json"
        before = self._missing_since or state.recall(name, dict[str, float]) or {}
        # A time that lies ahead was noted by a wrong clock.
        self._missing_since = {
            uuid: min(before.get(uuid, now), now) for uuid, disk in vg.disks.items() if not disk.is_here
        }
        if self._missing_since != before:
            state.remember(name, self._missing_since)
        after = settings.repair_after
        if after and settings.standby and time.clock_gettime(time.CLOCK_BOOTTIME) >= min(after, BOOT_SECONDS):
            for disk, since in self._missing_since.items():
                if now - since >= after and disk not in inventory.tags.orders:
                    self._replace(disk)

    def _replace(self, disk: str) -> None:
        found = tuple((match.device, match.contents) for match in self._matcher.matches())
        attempt = Attempt(f"replace the disk {disk}", found, MAX_RETRY_SECONDS)
        if not self._timetable.may_try(attempt):
            return
        self._timetable.note_failure(attempt)
        with submit.alone(self._group):
            proposal = self._propose(disk)
            submit.give(self._writer, proposal)
        assert proposal.newcomer
        what = proposal.before.vg.describe([disk]), self._group.name, proposal.newcomer.match.device.path
        log.warning("%s of group %s stays missing, and is replaced with %s", *what)

    def _propose(self, disk: str) -> Proposal:
        """With the smallest standby disk that will do."""
        group, found = self._group, scan.plan_for(self._group, self._matcher, replacing=disk)
        if found.obstacle:
            raise Refused(found.obstacle.message)
        inventory = group.cache.read(fresh=True)
        member = inventory.vg.disks.get(disk) if inventory else None
        if inventory is None or member is None or member.is_here or disk in inventory.tags.orders:
            raise Refused("it has been dealt with meanwhile")
        reasons = [f"{match.device.path}: {reason}" for match, reason in found.refused.items()]
        for newcomer in sorted(found.due, key=lambda it: (not it.match.label, it.match.device.size_bytes)):
            label = validate.label_for(found.survey, newcomer)
            order = validate.order_for(group, inventory, disk, Action.REPLACE, label)
            try:
                proposal = validate.check(group, validate.draft(group, inventory, order, newcomer))
            except Refused as error:
                reasons.insert(0, f"{newcomer.match.device.path}: {error}")
                continue
            if not any(isinstance(step, Rebuild | RemoveMissingDisks) for step in proposal.plan.steps):
                raise Refused("nothing that it held can be rebuilt")
            return proposal
        raise Refused("; ".join(reasons) or "none matches")
