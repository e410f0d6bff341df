"""Carrying out a group's orders: plan, take the steps that are ready, and plan again."""

import logging
import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import suppress

from csi_driver.disks.replace import disk_steps, planner, steps
from csi_driver.disks.replace.backlog import Backlog
from csi_driver.disks.replace.move import Mover
from csi_driver.disks.replace.observed import observe
from csi_driver.engine.step import Activity, Task
from csi_driver.errors import HeadroomError, WrongState
from csi_driver.lvm.changes import commands
from csi_driver.metadata import orders
from csi_driver.node.group import Group
from csi_driver.node.inventory import Inventory
from csi_driver.node.jobs import Pending
from csi_driver.node.node import Node
from csi_driver.waiting import wait_for

log = logging.getLogger(__name__)

WAIT_SECONDS = 2.0
IDLE_SECONDS = 30.0
# Each try may strain a dying disk.
MAX_RETRY_SECONDS = 600.0
# After so many rounds with a failure, the reason goes into the group's tags.
ROUNDS_UNTIL_STUCK = 3


def due(inventory: Inventory, activity: Activity) -> Iterator[Task]:
    key = f"the disks of group {inventory.vg.name}"
    if orders.read(inventory.vg.tags) and inventory.vg.writable and key not in activity.running:
        yield Task(key, key, blocked=key in activity.paused)


def run(node: Node, group: Group, _: str, stop: threading.Event) -> bool:
    """It lasts as long as any order does."""
    work, bad_rounds = _Work(node, group, stop), 0
    while work.do_what_is_ready() and not stop.is_set():
        reason = "; ".join(dict.fromkeys(work.failures.values()))
        bad_rounds = bad_rounds + 1 if reason else 0
        if reason:
            log.warning("the work on the disks of group %s will be tried again: %s", group.name, reason)
        _say_stuck(node, group, reason if bad_rounds >= ROUNDS_UNTIL_STUCK else "")
        if reason:
            if not work.sit_out(min(2.0 ** min(bad_rounds - 1, 16), MAX_RETRY_SECONDS)):
                bad_rounds = 0
        else:
            wait_for(work.announced, WAIT_SECONDS if work.plan and work.plan.steps else IDLE_SECONDS)
    return not stop.is_set()


def _say_stuck(node: Node, group: Group, reason: str) -> None:
    vg = group.cache.require().vg
    old, new = orders.stuck_tags(vg.tags), {orders.stuck_tag(reason)} if reason else set()
    if old != new:
        with group.lock.held():
            commands.retag_group(vg, old, new)
        node.jobs.announce()  # A call that waits for this work is now refused.


class _Work:
    def __init__(self, node: Node, group: Group, stop: threading.Event) -> None:
        self._node, self._group, self._stop = node, group, stop
        self._mover = Mover(group, stop)
        self.announced = node.jobs.watch()
        self.plan: steps.Plan | None = None
        self._backlog: Backlog | None = None
        # Of the last round, by what the step was about.
        self.failures: dict[Hashable, str] = {}

    def do_what_is_ready(self) -> bool:
        """One round. A step that fails holds up no other volume's. False once there is no order."""
        self.failures, self._backlog, last = {}, None, None
        skipped: set[Hashable] = set()
        while not self._stop.is_set():
            self.announced, step = self._node.jobs.watch(), None
            try:
                with self._group.lock.held():
                    inventory = self._group.cache.require()
                    if not orders.read(inventory.vg.tags):
                        return False
                    step = self._next(inventory, skipped)
                    if step is None:
                        return True
                    if (step, inventory.vg.sequence) == last:
                        raise WrongState(f"a step of the kind {type(step).__name__} had no effect")
                    site = disk_steps.Site(self._node, self._group, inventory, self._mover, self._stop)
                    afterwards = disk_steps.take(site, step)
                    last = None if afterwards else (step, inventory.vg.sequence)
                if afterwards:
                    afterwards()
                if not isinstance(step, steps.Move | steps.Rebuild | steps.AwaitSync):
                    self._node.jobs.announce()
            except (HeadroomError, OSError) as error:
                if step is None:
                    raise
                skipped.add(_subject(step))
                self._backlog = None
                if not isinstance(error, Pending) and not self._stop.is_set():
                    self.failures[_subject(step)] = str(error)
        return True

    def _next(self, inventory: Inventory, skipped: set[Hashable]) -> steps.Step | None:
        if self._backlog and (step := self._backlog.next(inventory.vg)) and _subject(step) not in skipped:
            return step
        observed = observe(inventory.vg)
        before, self.plan = self.plan, planner.plan(inventory, self._group.classes, observed)
        for each in set(self.plan.left) - set(before.left if before else ()):
            log.warning("the work on the disks of group %s waits for %s", self._group.name, each)
        ready = [step for step in self.plan.ready if _subject(step) not in skipped]
        self._backlog, step = Backlog(inventory.vg, ready), next(iter(ready), None)
        if step is None:
            self._note_failing_wipes(inventory, self.plan)
        return step

    def _note_failing_wipes(self, inventory: Inventory, plan: steps.Plan) -> None:
        awaited = {step.lv.name for step in plan.steps if isinstance(step, steps.AwaitRemoval)}
        for volume in inventory.volumes.values():
            reason = self._node.jobs.failure_of(volume.record.serves or volume.id)
            if reason and volume.lv.name in awaited:
                self.failures[volume.id] = (
                    f"{volume.id} cannot be wiped: {reason}. {disk_steps.FOR_A_DYING_DISK}"
                )

    def sit_out(self, seconds: float) -> bool:
        """The pause after a failure. False if a disk came or went, or an order was given, before its end."""

        def situation() -> object:
            with suppress(HeadroomError):
                vg = self._group.cache.require().vg
                here = [disk.is_here for disk in vg.disks.values()]
                return here, orders.read(vg.tags), orders.stuck_tags(vg.tags)
            return None

        before, due = situation(), time.monotonic() + seconds
        while (left := due - time.monotonic()) > 0 and not self._stop.is_set():
            wait_for(self._node.jobs.watch(), min(left, IDLE_SECONDS))
            if situation() != before:
                return False
        return True


def _subject(step: steps.Step) -> Hashable:
    match step:
        case steps.Move(part=part) | steps.Rebuild(part=part):
            return type(step).__name__, part.name
        case steps.Discard(lv):
            return lv.name
        case steps.DropMissingLegs():
            return steps.DropMissingLegs
    return step
