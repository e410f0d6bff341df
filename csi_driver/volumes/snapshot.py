"""Taking snapshots. A snapshot is a volume of its source's class that is never attached."""

from csi_driver.engine.runner import reconcile
from csi_driver.errors import Conflict, Exhausted
from csi_driver.metadata import ids
from csi_driver.metadata.ids import Kind
from csi_driver.metadata.states import State
from csi_driver.metadata.volume_tags import Record
from csi_driver.node.inventory import Volume
from csi_driver.node.node import Node
from csi_driver.volumes.building import under_construction
from csi_driver.volumes.copy import copies
from csi_driver.volumes.create import get_source


def create_snapshot(node: Node, name: str, source_id: str) -> Volume:
    """Return once the moment is fixed. A thick snapshot is ready later, when its copy is whole."""
    with (
        node.operations.locks.hold(f"the snapshot named {name!r}"),
        node.operations.sources.hold(source_id, most=None),
    ):
        return node.jobs.retry(lambda: _attempt(node, name, source_id))


def _attempt(node: Node, name: str, source_id: str) -> Volume:
    if existing := node.lookup.named(Kind.SNAPSHOT, name):
        return _again(existing, source_id)
    source = get_source(node, source_id, Kind.VOLUME)
    group, settings = node.group_of(source), node.class_of(source)
    if settings is None:
        raise Exhausted(f"class {source.record.class_name} is no longer configured on group {group.name}")
    record = Record(
        id=ids.new_id(Kind.SNAPSHOT, node.node_label, group.name),
        state=State.BUILDING,
        class_name=source.record.class_name,
        layout=source.record.layout,
        wipe=settings.wipe,
        name=name,
        source=source.id,
        header_bytes=source.record.header_bytes,
    )
    copies.flush(source)
    with under_construction(node, group, record.id):
        with group.lock.held():
            inventory = reconcile(node, group) or group.cache.require()
            if existing := inventory.named(Kind.SNAPSHOT, name):
                return _again(existing, source_id)
            snapshot = copies.allocate_copy(group, inventory, record, source.size_bytes, source)
        return copies.begin(node, snapshot)


def _again(snapshot: Volume, source_id: str) -> Volume:
    if snapshot.record.source != source_id:
        raise Conflict(f"a snapshot named {snapshot.record.name!r} exists, of {snapshot.record.source}")
    if snapshot.record.state is State.FAILED:
        # The caller has its ID and its time, so a copy of a later moment would be a false backup.
        raise copies.failure_of(snapshot)
    return snapshot
