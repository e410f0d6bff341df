"""Taking snapshots. A snapshot is a volume of its source's class that is never attached."""

from csi_driver.errors import Conflict, Exhausted
from csi_driver.volumes.provision import copies
from csi_driver.volumes.provision.building import under_construction
from csi_driver.volumes.provision.creation import get_source
from csi_driver.volumes.reconcile.changes import reconcile
from csi_driver.volumes.state import ids
from csi_driver.volumes.state.ids import Kind
from csi_driver.volumes.state.inventory import Volume
from csi_driver.volumes.state.records import Record
from csi_driver.volumes.state.states import State
from csi_driver.volumes.state.store import Store


def create_snapshot(store: Store, name: str, source_id: str) -> Volume:
    """Return once the moment is fixed. A thick snapshot is ready later, when its copy is whole."""
    with (
        store.operations.locks.hold(f"the snapshot named {name!r}"),
        store.operations.sources.hold(source_id, most=None),
    ):
        return store.jobs.retry(lambda: _attempt(store, name, source_id))


def _attempt(store: Store, name: str, source_id: str) -> Volume:
    if existing := store.lookup.named(Kind.SNAPSHOT, name):
        return _again(existing, source_id)
    source = get_source(store, source_id, Kind.VOLUME)
    group, settings = store.group_of(source), store.class_of(source)
    if settings is None:
        raise Exhausted(f"class {source.record.class_name} is no longer configured on group {group.name}")
    record = Record(
        id=ids.new_id(Kind.SNAPSHOT, store.node_label, group.name),
        state=State.BUILDING,
        class_name=source.record.class_name,
        layout=source.record.layout,
        wipe=settings.wipe,
        name=name,
        source=source.id,
        header_bytes=source.record.header_bytes,
    )
    copies.flush(source)
    with under_construction(store, group, record.id):
        with group.lock.held():
            inventory = reconcile(store, group) or group.cache.require()
            if existing := inventory.named(Kind.SNAPSHOT, name):
                return _again(existing, source_id)
            snapshot = copies.allocate_copy(group, inventory, record, source.size_bytes, source)
        return copies.begin(store, snapshot)


def _again(snapshot: Volume, source_id: str) -> Volume:
    if snapshot.record.source != source_id:
        raise Conflict(f"a snapshot named {snapshot.record.name!r} exists, of {snapshot.record.source}")
    if snapshot.record.state is State.FAILED:
        # The caller has its ID and its time, so a copy of a later moment would be a false backup.
        raise copies.failure_of(snapshot)
    return snapshot
