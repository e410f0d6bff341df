"""What is due in a group now: `plan`, with the time and what else runs. Nothing here changes anything."""

import math
from collections.abc import Iterator

from csi_driver.config import Config
from csi_driver.disks import free_space, owner, scrub, sync_rates
from csi_driver.disks.replace import planner
from csi_driver.engine import Activity, Job, Step
from csi_driver.errors import HeadroomError
from csi_driver.metadata import State
from csi_driver.node import Gone, Group, Inventory, Node
from csi_driver.volumes import trim
from csi_driver.waiting import in_thread
from csi_driver.work import plan

# A group that hangs must not hold up this one's loop, for which GetCapacity may be waiting.
LOOKUP_SECONDS = 10.0


def open_node(
    config: Config, node_id: str, location: str = "", serving: bool = True, is_driver: bool = False
) -> Node:
    return Node(config, node_id, location, serving, planner.project, is_driver)


def changes(node: Node, group: Group, inventory: Inventory) -> Iterator[Step]:
    if node.is_driver:
        yield from owner.due(inventory, node.node_label)
    building, to_spread = node.operations.building.now(), frozenset(group.pools_to_spread)
    yield from plan.changes(inventory, group.classes, building, group.pool_failures, to_spread)


def has_changes(
    node: Node, group: Group, inventory: Inventory | None, max_failures: float = math.inf
) -> bool:
    """But for those that are paused, or have failed more often than that."""
    if inventory is None:
        return False
    timetable = node.jobs.timetable
    attempts = (step.attempt(inventory) for step in changes(node, group, inventory))
    return any(
        not it or (timetable.may_try(it) and timetable.failures(it) <= max_failures) for it in attempts
    )


def read_settled(node: Node, group: Group) -> Inventory | None:
    """If changes are due, this wakes the loop and waits for it. They would move the figures. It does
    not wait for one that keeps failing, which the loop tries again by itself."""
    inventory = group.cache.read()
    if not has_changes(node, group, inventory, max_failures=1):
        return inventory
    group.passes.wake_and_wait()
    return group.cache.read()


def jobs(node: Node, group: Group, inventory: Inventory) -> tuple[list[Job], Activity]:
    """Those that are not running, and the activity by which they tell whether they are ready."""
    activity = _activity(node, inventory)
    of_disks = (job for each in (scrub, sync_rates, free_space) for job in each.due(group, inventory))
    timed = [job for job in (*trim.due(node, group), *of_disks) if job.key not in activity.running]
    return plan.jobs(inventory, activity) + timed, activity


def _activity(node: Node, inventory: Inventory) -> Activity:
    """Call this after the inventory was read. It checks running calls and jobs before other groups' tags.
    Each writes its tags before it ends, so this order cannot miss one."""
    running, building = node.jobs.running(), node.operations.building.now()
    copies = {volume.record.serves for volume in inventory.temporary()} - running
    return Activity(
        running=running,
        paused=node.jobs.timetable.paused(),
        being_read=node.being_read() if inventory.where(State.DELETED, State.WIPING) else frozenset(),
        unfinished_copies=frozenset(id_ for id_ in copies if id_ in building or _may_be_copying(node, id_)),
    )


def _may_be_copying(node: Node, id_: str) -> bool:
    try:
        copy = in_thread(lambda: node.lookup.find(id_)).result(LOOKUP_SECONDS)
    except Gone:  # The source must not wait for another group. Should that return, its copy fails.
        return False
    except (HeadroomError, TimeoutError):  # Another group does not answer. This one's other work goes on.
        return True
    return copy is not None and copy.record.state in (State.COPYING, State.COPIED)
