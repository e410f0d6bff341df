"""Taking snapshots. A snapshot is a volume of its source's class that is never attached."""

from csi_driver.engine import Runner
from csi_driver.errors import Conflict, Exhausted
from csi_driver.metadata import Kind, Record, State, ids
from csi_driver.node import Volume
from csi_driver.volumes.attach import encryption
from csi_driver.volumes.building import under_construction
from csi_driver.volumes.copy import copies
from csi_driver.volumes.create import get_source, lock_of


def create_snapshot(runner: Runner, name: str, source_id: str) -> Volume:
    """Return once the moment is fixed. A thick snapshot is ready later, when its copy is whole."""
    operations = runner.node.operations
    with operations.locks.hold(lock_of(Kind.SNAPSHOT, name)), operations.sources.hold(source_id, most=None):
        return runner.node.jobs.retry(lambda: _attempt(runner, name, source_id))


def _attempt(runner: Runner, name: str, source_id: str) -> Volume:
    if existing := runner.node.lookup.named(Kind.SNAPSHOT, name):
        return _again(existing, source_id)
    source = get_source(runner.node, source_id, Kind.VOLUME)
    group, settings = runner.node.group_of(source), runner.node.class_of(source)
    if settings is None:
        raise Exhausted(f"class {source.record.class_name} is no longer configured on group {group.name}")
    record = Record(
        id=ids.new_id(Kind.SNAPSHOT, runner.node.node_label, group.name),
        state=State.BUILDING,
        class_name=source.record.class_name,
        layout=source.record.layout,
        wipe=settings.wipe,
        name=name,
        source=source.id,
        header_bytes=source.record.header_bytes,
    )
    encryption.flush(source)
    with under_construction(runner, group, record.id):
        with group.lock.held():
            inventory = runner.settle(group) or group.cache.require()
            if existing := inventory.named(Kind.SNAPSHOT, name):
                return _again(existing, source_id)
            context = runner.context(group, inventory)
            snapshot = copies.allocate_copy(context, record, source.size_bytes, source)
        return copies.begin(runner, snapshot)


def _again(snapshot: Volume, source_id: str) -> Volume:
    if snapshot.record.source != source_id:
        raise Conflict(f"a snapshot named {snapshot.record.name!r} exists, of {snapshot.record.source}")
    if snapshot.record.state is State.FAILED:
        # The caller has its ID and its time, so a copy of a later moment would be a false backup.
        raise copies.failure_of(snapshot)
    return snapshot
