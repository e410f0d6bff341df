"""The job that gives a listed group the blank disks that appear.

It has a thread apart from the group's loop, so a disk that hangs holds up nothing else. While nothing changes
it reads only /dev, sysfs and the record.
"""

import contextlib
import logging
import threading
import time

from csi_driver.disks.discovery import blank, claim, members, scan
from csi_driver.disks.discovery.matcher import Matcher, unmatched
from csi_driver.disks.discovery.plan import Selection
from csi_driver.engine import Context, Job, Periodic, Runner
from csi_driver.errors import HeadroomError
from csi_driver.host import devices
from csi_driver.host.devices import printable
from csi_driver.lvm import settings
from csi_driver.node import Attempt, Group, Inventory, Pending, import_orders
from csi_driver.node.record import Known
from csi_driver.waiting import Stopped

log = logging.getLogger(__name__)

LOOK_SECONDS = 5.0
# Disks appear one by one, and so do the paths to one disk. They are taken once none has come for so long.
QUIET_SECONDS = 2.0


class Discovery(Job):
    kind = "discovery"
    max_pause_seconds = 300.0

    def __init__(self, runner: Runner, group: Group) -> None:
        super().__init__(f"blank disks for group {group.name}")
        self._runner, self._group, self._matcher = runner, group, Matcher(runner.node, group)
        # Set once the disks that were here at the start have been taken or refused.
        self.settled = threading.Event()
        self._planned_for: object = None
        self._is_done = False
        self._said: set[str] = set()

    def start(self) -> None:
        Periodic(f"look for {self.id}", self._look).start(self._runner.node)

    def attempt(self, inventory: Inventory | None = None) -> Attempt:
        return Attempt(self.key, self._planned_for, self.max_pause_seconds, LOOK_SECONDS)

    def _look(self) -> float:
        try:
            situation = self._situation()
        except Exception as error:
            self._group.why_absent = printable(str(error))
            self.settled.set()
            raise
        if situation != self._planned_for or not self._is_done:
            self._planned_for, self._is_done = situation, False
            self._runner.run(self._group, self)
        if self._planned_for is None:
            return 0
        self.settled.set()
        return LOOK_SECONDS

    def run(self, context: Context) -> None:
        group = self._group
        try:
            plan = scan.plan_for(group, self._matcher)
            failures = self._take(context, plan) if plan.due else []
            plan = scan.plan_for(group, self._matcher) if plan.due else plan
            if plan.survey.vg:
                members.give_tags(context.writer, group)
                members.follow_sizes(context.writer, group)
        except (HeadroomError, OSError) as error:
            group.why_absent = printable(str(error))
            raise
        if plan.survey.vg:
            group.record.note(plan.survey.vg, again=True)
        group.why_absent = "" if plan.survey.vg else printable(plan.absence.message)
        self._say(plan)
        if failures:
            raise HeadroomError("; ".join(map(str, failures)))
        if plan.fit or group.record.failure:
            raise Pending("a blank disk waits, or the record is not kept")
        self._is_done = True

    def _take(self, context: Context, plan: Selection) -> list[HeadroomError]:
        before = self._present()
        time.sleep(QUIET_SECONDS)
        if self._present() != before or context.node.jobs.stopping:
            self._planned_for = None
            raise Stopped
        try:
            return claim.take(context.writer, self._group, self._matcher, plan)
        finally:  # What the attempt itself has changed is no reason to try again sooner.
            self._planned_for = self._situation()

    def _situation(self) -> object:
        """What a plan depends on, as far as it shows without LVM. Writes count only as what they leave."""
        group, known = self._group, None
        with contextlib.suppress(HeadroomError):
            known = group.record.read()
        last = None if group.cache.is_gone else group.cache.last
        disks = [
            (match.device.inode, match.device.size_bytes, blank.refusal(match, known.labels if known else ()))
            for match in self._matcher.matches()
        ]
        is_importing = import_orders.read(group.name) is not None
        if last is None:
            return (
                disks,
                known,
                settings.current(),
                list(scan.traces_of(group.name, known or Known())),
                is_importing,
            )
        vg = last.vg
        own = members.lacking_tags(group, vg), [devices.size_of(disk.path) for disk in vg.disks.values()]
        return disks, known, settings.current(), vg.uuid, vg.missing_disks, vg.writable, own, is_importing

    def _present(self) -> set[int]:
        """Logical volumes are left out, since they come and go all the time."""
        return {match.device.inode for match in self._matcher.matches() if not match.device.volume}

    def _say(self, plan: Selection) -> None:
        """Each thing once, for as long as it holds."""
        subject = f"volume group {self._group.name}"
        lines = {f"{subject}: no disk matches {each!r}": logging.INFO for each in unmatched(self._group)}
        for match, reason in plan.refused.items():
            lines[f"{subject} does not take {match.device.path}: {reason}"] = logging.INFO
        if plan.obstacle and (plan.fit or not plan.survey.vg):
            lines[f"{subject} takes no disk: {'. '.join(plan.obstacle)}"] = logging.WARNING
        for line, level in lines.items():
            if line not in self._said:
                log.log(level, "%s", printable(line))
        self._said = set(lines)
