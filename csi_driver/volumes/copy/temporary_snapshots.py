"""The temporary LVM snapshot that holds a volume still while it is copied, and its borrowed space."""

import logging
from dataclasses import dataclass

from csi_driver.capacity import per_disk
from csi_driver.classes import backend_under, capacity_in
from csi_driver.classes.space import Space
from csi_driver.engine import Runner, Situation, Writer
from csi_driver.errors import Exhausted
from csi_driver.lvm.model import snapshot_bytes_for
from csi_driver.metadata import Record, State, ids
from csi_driver.node import Group, Inventory, Pending, Volume
from csi_driver.volumes.wipe.wipe_job import WipeVolume

log = logging.getLogger(__name__)

GROW_AT_FILL = 1 / 3
# A copy gives way to tenants at most until they have used this part of the room that its snapshot can have.
HURRY_AT_FILL = 1 / 8


def create(runner: Runner, inventory: Inventory, source: Volume, serves: str) -> None:
    """With the source's group locked: fix the source's contents as they are now."""
    if any(each.record.serves == serves for each in inventory.temporary()):
        raise Pending(f"the temporary snapshot of an earlier try at {serves} is still being wiped")
    node, class_name, backend = runner.node, source.record.class_name, backend_under(source.lv)
    group, settings = node.group_of(source), node.class_of(source)
    if settings is None:
        raise Exhausted(f"class {class_name} is no longer configured, so it has no room to lend")
    id_ = ids.new_id(ids.Kind.TEMPORARY, node.node_label, group.name)
    record = Record(
        id_, State.READY, class_name, source.record.layout, settings.wipe, source=source.id, serves=serves
    )
    space = Space(group, inventory, class_name)
    capacity = space.require(lambda now: backend.loan(now, source) is not None, backend.describe_loan(source))
    runner.writer.snapshot(source, record, backend.loan(capacity, source) or [])


@dataclass(frozen=True)
class CleanUp(WipeVolume):
    """Wipe and remove a temporary snapshot that no copy needs."""

    # Under that ID as its key, it never runs together with the copy.
    copy: str

    kind = "clean-up"

    @property
    def key(self) -> str:
        return self.copy

    def ready(self, now: Situation) -> bool:
        return self.copy not in now.activity.unfinished_copies | now.activity.paused


def grow(writer: Writer, group: Group, id_: str) -> bool:
    """Double the temporary snapshot, as far as there is space to borrow. False if there was none."""
    with group.lock.held():
        inventory = group.cache.require()
        snapshot = inventory.volumes[id_]
        settings = group.classes.get(snapshot.record.class_name)
        most = snapshot_bytes_for(inventory.vg.volumes[snapshot.lv.origin].size_bytes)
        wanted = min(snapshot.size_bytes, most - snapshot.size_bytes)
        if settings is None or wanted <= 0 or inventory.unreserved:
            return False
        runs = capacity_in(group, inventory, snapshot.record.class_name).lend(wanted)
        if runs:
            writer.extend_snapshot(inventory.vg, snapshot.lv.name, runs)
            extents = per_disk(runs).total()
            log.info("grew the temporary snapshot of %s by %d extents", snapshot.record.serves, extents)
        return bool(runs)


def is_pressed(group: Group, id_: str, fill: float, left_bytes: int) -> bool:
    """Whether a classic snapshot that is so full could overflow if its copy, which has so much left to do,
    took its time. A copy that hurries goes about as fast as tenants can fill its snapshot."""
    inventory = group.cache.last
    snapshot = inventory and inventory.volumes.get(id_)
    if not (inventory and snapshot and snapshot.lv.origin and snapshot.record.class_name in group.classes):
        return True
    wanted = snapshot_bytes_for(inventory.vg.volumes[snapshot.lv.origin].size_bytes) - snapshot.size_bytes
    if wanted <= 0:
        return False
    rivals = sum(each.lv.is_classic_snapshot for each in inventory.temporary())
    capacity = capacity_in(group, inventory, snapshot.record.class_name)
    runs = () if inventory.unreserved else capacity.lend(rivals * wanted)
    more = per_disk(runs).total() * inventory.vg.extent_bytes // rivals
    room, used = snapshot.size_bytes + more, fill * snapshot.size_bytes
    return more < wanted and (used > HURRY_AT_FILL * room or room - used < left_bytes)
