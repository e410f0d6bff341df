"""The threads that serve a node. Each group has its own, since any group may hang."""

import logging
import time
from concurrent.futures import Future, wait
from contextlib import nullcontext, suppress
from functools import partial

from csi_driver.classes import capacity_in, space
from csi_driver.classes.thin import pool_sites
from csi_driver.disks import monitor, owner
from csi_driver.disks.discovery.discovery_job import Discovery
from csi_driver.disks.imports import import_job
from csi_driver.disks.replace import recovery
from csi_driver.engine import Periodic, Runner, Situation, carry_out
from csi_driver.errors import Busy, HeadroomError
from csi_driver.metadata import group_tags
from csi_driver.node import Group, Inventory, Node, ownership
from csi_driver.waiting import in_thread
from csi_driver.work import due, plan
from csi_driver.writer import LvmWriter

log = logging.getLogger(__name__)

START_SECONDS = 15.0
DISKS_SECONDS = 60.0
# A look at an idle group finds one that has appeared, and warns of a thin pool that fills.
IDLE_SECONDS = 30.0
# Between looks at a pool that is to spread to new disks before it is full.
POOL_SECONDS = 3.0


def start(node: Node, standing_in: bool = False) -> Runner:
    """Return once the groups that answer have been read, and have taken their blank disks. No wipe starts
    before they are read, since any of them may show a copy that reads the volume. A command that is
    `standing_in` for a driver takes no disk."""
    runner = Runner(node, LvmWriter(node), partial(due.changes, node))
    first_reads = {group: in_thread(partial(_first_read, runner, group)) for group in node.groups.values()}
    for first_read in wait(first_reads.values(), START_SECONDS).done:
        if isinstance(error := first_read.exception(), ownership.OtherDriver):
            raise error
    answered = {group for group, first_read in first_reads.items() if first_read.done()}
    discoveries = {each: Discovery(runner, each) for each in first_reads if each.patterns and not standing_in}
    for group, first_read in first_reads.items():
        group.cache.prepare = partial(_work_out_figures, group)
        ownership.on_wake(group.name, partial(_look_again, node, group), lambda: node.jobs.stopping)
        owner.answer_roll_calls(node, runner.writer, group)
        if not standing_in:
            monitor.start(node, runner.writer, group)
        if discovery := discoveries.get(group):
            discovery.start()
        in_thread(partial(_Loop(runner, group).run, first_read, discovery))
    deadline = time.monotonic() + DISKS_SECONDS
    for group in answered & discoveries.keys():
        discoveries[group].settled.wait(deadline - time.monotonic())
    return runner


def _first_read(runner: Runner, group: Group) -> None:
    """A group that has no owner gets one before any volume of it is staged."""
    node = runner.node
    inventory = group.cache.read()
    if inventory and node.is_driver and any(owner.due(inventory, node.node_label)):
        list(carry_out(runner.context(group), partial(owner.due, node_label=node.node_label)))


def _work_out_figures(group: Group, inventory: Inventory) -> None:
    for name in group.classes:
        capacity_in(group, inventory, name)
        capacity_in(group, inventory, name, inventory.half_built)


def _look_again(node: Node, group: Group) -> None:
    # While the lock is held, reads give what its holder saw, which may be from before the command.
    with suppress(Busy), group.lock.held():
        node.jobs.timetable.retry_now(group.name)
    node.jobs.announce()


class _Loop:
    """Hands the runner what is due in one group."""

    def __init__(self, runner: Runner, group: Group) -> None:
        self._runner, self._node, self._group = runner, runner.node, group
        self._disks_seen: object = None

    def run(self, first_read: Future[None], discovery: Discovery | None) -> None:
        wait([first_read])
        self._resume()
        if discovery:  # Pools and legs are then laid out on all the disks that are here.
            discovery.settled.wait(DISKS_SECONDS)
        what, sleep = f"reconcile volume group {self._group.name}", self._group.passes.sleep
        Periodic(what, self._look, lambda: nullcontext(sleep)).run(self._node)

    def _resume(self) -> None:
        """Without the lock, whose holder may be waiting for this."""
        if (inventory := self._group.cache.last) is None:
            return
        if recovery.cut_off_pvmoves(inventory.vg) or recovery.has_remnants(inventory.vg):
            with suppress(OSError):
                self._runner.writer.resume_pvmove(inventory.vg)
        for volume in plan.to_resume(inventory):
            log.warning("resuming %s, which was left suspended", volume.id)
            try:
                self._runner.writer.refresh(volume.vg, volume.lv)
            except (HeadroomError, OSError) as error:
                log.error("cannot resume %s: %s", volume.id, error)

    def _look(self) -> float:
        group = self._group
        for job in import_job.due(group):  # The group need not be here.
            self._runner.start(group, job)
        try:
            inventory = self._settle()
        except HeadroomError:
            if group.cache.last and not group.cache.is_gone:  # A mirror may be waiting for its leg.
                self._start_jobs(group.cache.last, only_retries=True)
            raise
        vg = inventory and inventory.vg
        disks = vg and ([(vg.disks[d].is_here, d) for d in vg.missing_disks], group_tags.of(vg).orders)
        if disks != self._disks_seen:
            self._disks_seen = disks
            self._node.jobs.timetable.retry_now(group.name)
        for name in group.classes:
            space.figures_in(group, inventory, name)  # For the log.
        waits = self._start_jobs(inventory) if inventory else []
        if inventory and any(
            pool_sites.unbuilt_bytes(inventory, group.classes, name) for name in group.classes
        ):
            waits.append(POOL_SECONDS)
        return min(IDLE_SECONDS, group.settings.scrub_every or IDLE_SECONDS, *waits)

    def _settle(self) -> Inventory | None:
        """It takes the lock only if there is something to do."""
        group = self._group
        with group.passes.making_changes():
            inventory = group.cache.read()
            if inventory:
                group.zeros.follow(inventory.vg)
            if not due.has_changes(self._node, group, inventory):
                return inventory
            with group.lock.held():
                return self._runner.settle(group)

    def _start_jobs(self, inventory: Inventory, only_retries: bool = False) -> list[float]:
        """Returns how soon each job that is not ready is to be looked at again."""
        jobs, activity = due.jobs(self._node, self._group, inventory)
        ready = [job for job in jobs if job.ready(Situation(inventory, activity))]
        for job in ready:
            if not only_retries or self._node.jobs.timetable.failures(job.attempt()):
                self._runner.start(self._group, job)
        return [job.look_seconds for job in jobs if job not in ready]
