"""Gathering what `plan` needs, and reading a group for figures. Nothing here changes anything."""

from collections.abc import Iterator

from csi_driver.disks.scrub import scrub_job
from csi_driver.engine.step import Activity
from csi_driver.errors import HeadroomError
from csi_driver.metadata.states import State
from csi_driver.node.group import Group
from csi_driver.node.inventory import Inventory
from csi_driver.node.lookup import Gone
from csi_driver.node.node import Node
from csi_driver.volumes import trim
from csi_driver.volumes.wipe import wipe_job
from csi_driver.waiting import in_thread
from csi_driver.work import plan

# A group that hangs must not hold up this one's loop, for which GetCapacity may be waiting.
LOOKUP_SECONDS = 10.0


def read_reconciled(node: Node, group: Group) -> Inventory | None:
    """If changes are due, this wakes the loop and waits for it. They would move the figures. It does
    not wait for one that keeps failing, which the loop tries again by itself."""
    inventory, failures = group.cache.read(), node.jobs.timetable.failures
    attempts = map(plan.attempt_at, changes_due(node, group, inventory))
    if all(attempt and failures(attempt) > 1 for attempt in attempts):
        return inventory
    group.passes.wake_and_wait()
    return group.cache.read()


def changes_due(node: Node, group: Group, inventory: Inventory | None) -> Iterator[plan.Change]:
    """But for those that are put off after a failure."""
    if inventory:
        building = node.operations.building.now()
        for change in plan.changes(inventory, group.classes, building, group.pool_failures):
            if (attempt := plan.attempt_at(change)) is None or node.jobs.timetable.may_try(attempt):
                yield change


def activity_around(node: Node, inventory: Inventory) -> Activity:
    """Call this after the inventory was read. It checks running calls and jobs before other groups' tags.
    Each writes its tags before it ends, so this order cannot miss one."""
    running, building = node.jobs.running(), node.operations.building.now()
    copies = {volume.record.serves for volume in inventory.temporary()} - running
    group = node.groups[inventory.vg.name]
    return Activity(
        running=running,
        paused=node.jobs.paused(),
        being_read=wipe_job.being_read(node) if inventory.where(State.DELETED, State.WIPING) else frozenset(),
        unfinished_copies=frozenset(id_ for id_ in copies if id_ in building or _may_be_copying(node, id_)),
        to_trim=trim.whose_time_has_come(node, group.classes),
        to_scrub=frozenset(holder.lv.name for holder in scrub_job.wanted(group, inventory)),
        has_background_rate=bool(group.rate_limit.ceiling),
    )


def _may_be_copying(node: Node, id_: str) -> bool:
    try:
        copy = in_thread(lambda: node.lookup.find(id_)).result(LOOKUP_SECONDS)
    except Gone:  # The source must not wait for another group. Should that return, its copy fails.
        return False
    except (HeadroomError, TimeoutError):  # Another group does not answer. This one's other work goes on.
        return True
    return copy is not None and copy.record.state in (State.COPYING, State.COPIED)
