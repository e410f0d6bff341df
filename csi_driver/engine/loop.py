"""One thread for each group, which carries out what `plan` finds due. Any group may hang."""

import contextlib
import logging
import threading
import time
from concurrent.futures import Future, wait
from functools import partial

from csi_driver.classes import space
from csi_driver.disks import monitor
from csi_driver.disks.discovery import discovery_job
from csi_driver.disks.replace import move
from csi_driver.engine import runner
from csi_driver.errors import Busy, HeadroomError
from csi_driver.lvm.changes import activation, pvmove
from csi_driver.node import ownership
from csi_driver.node.group import Group
from csi_driver.node.inventory import Inventory
from csi_driver.node.node import Node
from csi_driver.waiting import in_thread
from csi_driver.work import activity, plan

log = logging.getLogger(__name__)

START_SECONDS = 15.0
DISKS_SECONDS = 60.0
BUSY_SECONDS = 2.0
# A look at an idle group finds one that has appeared, and warns of a thin pool that fills.
IDLE_SECONDS = 30.0


def start(node: Node, standing_in: bool = False) -> None:
    """Return once the groups that answer have been read, and have taken their blank disks. No wipe starts
    before they are read, since any of them may show a copy that reads the volume. A command that is
    `standing_in` for a driver takes no disk."""
    first_reads = {group: in_thread(group.cache.read) for group in node.groups.values()}
    for first_read in wait(first_reads.values(), START_SECONDS).done:
        if isinstance(error := first_read.exception(), ownership.OtherDriver):
            raise error
    answered = {group for group, first_read in first_reads.items() if first_read.done()}
    settled = {
        group: discovery_job.start(node, group) for group in first_reads if group.patterns and not standing_in
    }
    for group, first_read in first_reads.items():
        ownership.on_wake(group.name, partial(_look_again, node, group), lambda: node.jobs.stopping)
        if not standing_in:
            monitor.start(node, group)
        threading.Thread(target=_run, args=(node, group, first_read, settled.get(group)), daemon=True).start()
    deadline = time.monotonic() + DISKS_SECONDS
    for group in answered & settled.keys():
        settled[group].wait(deadline - time.monotonic())


def _look_again(node: Node, group: Group) -> None:
    # While the lock is held, reads give what its holder saw, which may be from before the command.
    with contextlib.suppress(Busy), group.lock.held():
        node.jobs.retry_now()
    node.jobs.announce()


def _run(
    node: Node, group: Group, first_read: Future[Inventory | None], settled: threading.Event | None
) -> None:
    wait([first_read])
    _resume(group)
    if settled:  # Pools and legs are then laid out on all the disks that are here.
        settled.wait(DISKS_SECONDS)
    complaint, pause = "", BUSY_SECONDS
    disks_seen: object = None
    while not node.jobs.stopping:
        try:
            inventory = _make_changes(node, group)
            disks = inventory and inventory.vg.missing_disks
            if disks != disks_seen:
                disks_seen = disks
                node.jobs.retry_now()
            for name in group.classes:
                space.figures_in(group, inventory, name)  # For the log.
            pause = BUSY_SECONDS if inventory and _start_jobs(node, group, inventory) else IDLE_SECONDS
            pause = min(pause, group.settings.scrub_every or pause)
            complaint = ""
        except Exception as error:
            if str(error) != complaint:
                expected = isinstance(error, HeadroomError)
                log.warning("cannot reconcile volume group %s: %s", group.name, error, exc_info=not expected)
            pause = min(2 * pause, IDLE_SECONDS) if complaint else BUSY_SECONDS
            complaint = str(error)
        group.passes.sleep(pause)


def _resume(group: Group) -> None:
    """Without the lock, whose holder may be waiting for this."""
    if (inventory := group.cache.last) is None:
        return
    if move.cut_off(inventory.vg) or move.has_remnants(inventory.vg):
        with contextlib.suppress(OSError):
            pvmove.resume_devices(inventory.vg)
    for volume in plan.to_resume(inventory):
        log.warning("resuming %s, which was left suspended", volume.id)
        try:
            activation.refresh(volume.vg, volume.lv)
        except (HeadroomError, OSError) as error:
            log.error("cannot resume %s: %s", volume.id, error)


def _make_changes(node: Node, group: Group) -> Inventory | None:
    """It takes the lock only if there is something to do."""
    with group.passes.making_changes():
        inventory = group.cache.read()
        if inventory:
            group.zeros.follow(inventory.vg)
        if not any(activity.changes_due(node, group, inventory)):
            return inventory
        with group.lock.held():
            return runner.reconcile(node, group)


def _start_jobs(node: Node, group: Group, inventory: Inventory) -> bool:
    """True if one is blocked."""
    due = plan.jobs(inventory, activity.activity_around(node, inventory))
    for kind, task in due:
        if not task.blocked:
            node.jobs.start(task.key, kind.name, partial(kind.run, node, group, task.id))
    return any(task.blocked for _, task in due)
