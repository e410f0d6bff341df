"""One thread for each listed group, which gives it the blank disks that appear.

It is apart from the group's loop, so a disk that hangs holds up nothing else. While nothing changes it reads
only /dev, sysfs and the record.
"""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterable

from csi_driver.disks.discovery import blank, claim, scan
from csi_driver.disks.discovery.matcher import Matcher, unmatched
from csi_driver.disks.discovery.plan import Selection
from csi_driver.errors import HeadroomError
from csi_driver.host.devices import printable
from csi_driver.lvm import settings
from csi_driver.node.group import Group
from csi_driver.node.node import Node

log = logging.getLogger(__name__)

LOOK_SECONDS = 5.0
# Disks appear one by one, and so do the paths to one disk. They are taken once none has come for so long.
QUIET_SECONDS = 2.0
# After a failure, and while a blank disk waits. The pause doubles.
RETRY_SECONDS = 5.0
MAX_RETRY_SECONDS = 300.0


def start(node: Node, group: Group) -> threading.Event:
    """The event is set once the disks that are here now have been taken or refused."""
    watcher = _Watcher(node, group)
    threading.Thread(target=watcher.run, daemon=True).start()
    return watcher.settled


class _Watcher:
    def __init__(self, node: Node, group: Group) -> None:
        self._node, self._group, self._matcher = node, group, Matcher(node, group)
        self.settled = threading.Event()
        self._planned_for: object = None
        self._retry_at, self._retry_pause = math.inf, RETRY_SECONDS
        self._said: set[str] = set()

    def run(self) -> None:
        while not self._node.jobs.stopping:
            try:
                situation = self._situation()
                if situation != self._planned_for:
                    self._retry_pause = RETRY_SECONDS
                if situation != self._planned_for or time.monotonic() >= self._retry_at:
                    self._planned_for = situation
                    if not self._attend():
                        self._planned_for = None
                        continue
            except Exception as error:
                self._fail(error)
            self.settled.set()
            time.sleep(LOOK_SECONDS)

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
        if last is None:
            return disks, known, settings.current(), list(scan.traces_of(group.name))
        return disks, known, settings.current(), last.vg.uuid, last.vg.missing_disks, last.vg.writable

    def _attend(self) -> bool:
        """False if the disks changed while it waited for them to be quiet."""
        group, failures = self._group, []
        plan = scan.plan_for(group, self._matcher)
        if plan.due:
            before = self._present()
            time.sleep(QUIET_SECONDS)
            if self._present() != before or self._node.jobs.stopping:
                return False
            failures = claim.take(group, self._matcher, plan.due)
            self._planned_for = self._situation()
            plan = scan.plan_for(group, self._matcher)
        if plan.survey.vg:
            group.record.note(plan.survey.vg, again=True)
        group.why_absent = "" if plan.survey.vg else printable(plan.absence.message)
        self._say(plan, failures)
        self._retry_at = math.inf
        if plan.fit or failures or group.record.failure:
            self._retry_later()
        return True

    def _present(self) -> set[int]:
        """Logical volumes are left out, since they come and go all the time."""
        return {match.device.inode for match in self._matcher.matches() if not match.device.volume}

    def _retry_later(self) -> None:
        self._retry_at = time.monotonic() + self._retry_pause
        self._retry_pause = min(2 * self._retry_pause, MAX_RETRY_SECONDS)

    def _fail(self, error: Exception) -> None:
        self._group.why_absent = printable(str(error))
        line = f"cannot give disks to volume group {self._group.name}: {error}"
        if line not in self._said:
            self._said.add(line)
            log.warning("%s", printable(line), exc_info=not isinstance(error, HeadroomError | OSError))
        # What the attempt itself has changed is no reason to try again sooner.
        with contextlib.suppress(Exception):
            self._planned_for = self._situation()
        self._retry_later()

    def _say(self, plan: Selection, failures: Iterable[HeadroomError]) -> None:
        """Each thing once, for as long as it holds."""
        subject = f"volume group {self._group.name}"
        lines = {f"{subject}: no disk matches {each!r}": logging.INFO for each in unmatched(self._group)}
        for match, reason in plan.refused.items():
            lines[f"{subject} does not take {match.device.path}: {reason}"] = logging.INFO
        if plan.obstacle and (plan.fit or not plan.survey.vg):
            lines[f"{subject} takes no disk: {'. '.join(plan.obstacle)}"] = logging.WARNING
        lines |= {f"{subject}: {error}": logging.WARNING for error in failures}
        for line, level in lines.items():
            if line not in self._said:
                log.log(level, "%s", printable(line))
        self._said = set(lines)
