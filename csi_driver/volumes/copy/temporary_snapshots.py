"""The temporary LVM snapshot that holds a volume still while it is copied, and its borrowed space."""

import logging
from collections.abc import Iterator

from csi_driver import writer
from csi_driver.capacity.extents import Run, per_disk
from csi_driver.classes import space
from csi_driver.classes.backend import ClassCapacity
from csi_driver.classes.backends import backend_under
from csi_driver.classes.capacity import capacity_of
from csi_driver.engine.step import Activity, Task
from csi_driver.errors import Exhausted
from csi_driver.lvm.changes import commands
from csi_driver.metadata import ids
from csi_driver.metadata.states import Event, State
from csi_driver.metadata.volume_tags import Record
from csi_driver.node.group import Group
from csi_driver.node.inventory import Inventory, Volume
from csi_driver.node.jobs import Pending
from csi_driver.node.node import Node
from csi_driver.volumes.wipe import unwiped

log = logging.getLogger(__name__)

# All of it is wiped afterwards, so it starts small: enough for the writes between two looks at it.
FIRST_BYTES = 512 << 20
MIN_BYTES = 256 << 10
GROW_AT_FILL = 1 / 3


def create(node: Node, inventory: Inventory, source: Volume, serves: str) -> None:
    """With the source's group locked: fix the source's contents as they are now."""
    if any(each.record.serves == serves for each in inventory.temporary()):
        raise Pending(f"the temporary snapshot of an earlier try at {serves} is still being wiped")
    group, class_name = node.group_of(source), source.record.class_name
    settings = node.class_of(source)
    record = Record(
        id=ids.new_id(ids.Kind.TEMPORARY, node.node_label, group.name),
        state=State.READY,
        class_name=class_name,
        layout=source.record.layout,
        wipe=settings.wipe if settings else source.record.wipe,
        source=source.id,
        serves=serves,
    )

    def borrow() -> list[Run]:
        if settings is None:
            raise Exhausted(f"class {class_name} is no longer configured, so it has no room to lend")
        if source.lv.is_thin:
            _require_room_in_pool(group, inventory, source)
            return []
        wanted = min(FIRST_BYTES, commands.snapshot_bytes_for(source.lv.size_bytes))

        def fits(capacity: ClassCapacity) -> bool:
            extents = per_disk(_borrow(capacity, wanted)).total()
            return extents * source.vg.extent_bytes >= min(wanted, MIN_BYTES)

        what = "the temporary snapshot of a copy"
        return _borrow(space.require(group, inventory, class_name, fits, what, Exhausted), wanted)

    tags = writer.first_tags(record, Event.CREATE_WHOLE)
    backend_under(source.lv).snapshot(source, ids.lv_name_of(record.id), tags, borrow)


def _require_room_in_pool(group: Group, inventory: Inventory, source: Volume) -> None:
    """A thin snapshot cannot be held to a size. If all of its source is rewritten, it takes as much again."""
    size = source.lv.size_bytes
    what = f"the temporary snapshot of a copy, which borrows the {size} bytes of its source from the pool"
    space.require(
        group, inventory, source.record.class_name, lambda it: size <= it.lendable_bytes, what, Exhausted
    )


def abandoned(inventory: Inventory, activity: Activity) -> Iterator[Task]:
    """Each is wiped under its copy's ID, so that the two jobs never run together."""
    for volume in inventory.temporary():
        if (copy := volume.record.serves) not in activity.running:
            yield Task(volume.id, copy, blocked=copy in activity.unfinished_copies or copy in activity.paused)


def grow(group: Group, id_: str) -> bool:
    """Double the temporary snapshot, as far as there is space to borrow. False if there was none."""
    with group.lock.held():
        inventory = group.cache.require()
        snapshot = inventory.volumes[id_]
        settings = group.classes.get(snapshot.record.class_name)
        most = commands.snapshot_bytes_for(inventory.vg.volumes[snapshot.lv.origin].size_bytes)
        wanted = min(snapshot.size_bytes, most - snapshot.size_bytes)
        # Extents that are listed as unwiped are free in LVM until the loop has reserved them.
        if settings is None or wanted <= 0 or unwiped.due(inventory):
            return False
        runs = _borrow(capacity_of(inventory, group.classes, snapshot.record.class_name), wanted)
        if runs:
            commands.extend_snapshot(inventory.vg, snapshot.lv.name, runs)
            extents = per_disk(runs).total()
            log.info("grew the temporary snapshot of %s by %d extents", snapshot.record.serves, extents)
        return bool(runs)


def _borrow(capacity: ClassCapacity, size_bytes: int) -> list[Run]:
    return (
        capacity.ledger.lend(-(-size_bytes // capacity.ledger.pool.extent_bytes)) if capacity.ledger else []
    )
