"""Gathering what `plan` needs, and reading a group for figures. Nothing here changes anything."""

from collections.abc import Iterator

from csi_driver.errors import HeadroomError
from csi_driver.volumes.jobs import scrubbing, trimming, wiping
from csi_driver.volumes.jobs.kinds import Activity
from csi_driver.volumes.reconcile import plan
from csi_driver.volumes.state.group import Group
from csi_driver.volumes.state.inventory import Inventory
from csi_driver.volumes.state.lookup import Gone
from csi_driver.volumes.state.states import State
from csi_driver.volumes.state.store import Store
from csi_driver.waiting import in_thread

# A group that hangs must not hold up this one's loop, for which GetCapacity may be waiting.
LOOKUP_SECONDS = 10.0


def read_reconciled(store: Store, group: Group) -> Inventory | None:
    """If changes are due, this wakes the loop and waits for it. They would move the figures. It does
    not wait for one that keeps failing, which the loop tries again by itself."""
    inventory, failures = group.cache.read(), store.jobs.timetable.failures
    attempts = map(plan.attempt_at, changes_due(store, group, inventory))
    if all(attempt and failures(attempt) > 1 for attempt in attempts):
        return inventory
    group.passes.wake_and_wait()
    return group.cache.read()


def changes_due(store: Store, group: Group, inventory: Inventory | None) -> Iterator[plan.Change]:
    """But for those that are put off after a failure."""
    if inventory:
        building = store.operations.building.now()
        for change in plan.changes(inventory, group.classes, building, group.pool_failures):
            if (attempt := plan.attempt_at(change)) is None or store.jobs.timetable.may_try(attempt):
                yield change


def activity_around(store: Store, inventory: Inventory) -> Activity:
    """Call this after the inventory was read. It checks running calls and jobs before other groups' tags.
    Each writes its tags before it ends, so this order cannot miss one."""
    running, building = store.jobs.running(), store.operations.building.now()
    copies = {volume.record.serves for volume in inventory.temporary()} - running
    group = store.groups[inventory.vg.name]
    return Activity(
        running=running,
        paused=store.jobs.paused(),
        being_read=wiping.being_read(store) if inventory.where(State.DELETED, State.WIPING) else frozenset(),
        unfinished_copies=frozenset(id_ for id_ in copies if id_ in building or _may_be_copying(store, id_)),
        to_trim=trimming.whose_time_has_come(store, group.classes),
        to_scrub=frozenset(holder.lv.name for holder in scrubbing.wanted(group, inventory)),
        has_background_rate=bool(group.pace.ceiling),
    )


def _may_be_copying(store: Store, id_: str) -> bool:
    try:
        copy = in_thread(lambda: store.lookup.find(id_)).result(LOOKUP_SECONDS)
    except Gone:  # The source must not wait for another group. Should that return, its copy fails.
        return False
    except (HeadroomError, TimeoutError):  # Another group does not answer. This one's other work goes on.
        return True
    return copy is not None and copy.record.state in (State.COPYING, State.COPIED)
