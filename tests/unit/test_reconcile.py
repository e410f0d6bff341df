"""The table of states, and what the reconciler plans from any tags."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from csi_driver.capacity.extents import Run
from csi_driver.classes.capacity import RecordLegs
from csi_driver.classes.thin.pool_steps import ActivatePool
from csi_driver.classes.thin.sized_pools import CreatePool
from csi_driver.engine.step import Activity, Situation
from csi_driver.errors import WrongState
from csi_driver.metadata import group_tags, states, volume_tags
from csi_driver.metadata.ids import Kind
from csi_driver.metadata.states import Event, State
from csi_driver.node.node import sources_of
from csi_driver.volumes.building import RemoveHalfBuilt
from csi_driver.volumes.wipe.unwiped import ReserveUnwiped
from csi_driver.work import plan
from tests.pools import EXTENT, LINEAR, MIRROR, THIN
from tests.unit.groups import id_of, inventory_of, logical_volume, ours, record
from tests.unit.model import storage_class

CLASSES = {"main": storage_class(LINEAR)}
IDS = [id_of(kind, number) for kind in ("vol", "snap") for number in range(3)]
some_ids = st.frozensets(st.sampled_from(IDS))


@st.composite
def any_records(draw):
    found = []
    for id_ in draw(st.lists(st.sampled_from(IDS), unique=True)):
        # A source is older than its copy.
        source = draw(st.sampled_from(["", *IDS[: IDS.index(id_)]]))
        kind, number = id_.partition("_")[0], IDS.index(id_) % 3
        found.append(record(kind, number, draw(st.sampled_from(State)), source=source))
    for number, copy in enumerate(draw(st.lists(st.sampled_from(IDS), unique=True, max_size=3))):
        state, source = draw(st.sampled_from([State.READY, State.WIPING])), draw(st.sampled_from(IDS))
        found.append(record("tmp", number, state, serves=copy, source=source))
    return found


def idle(inventory):
    """The activity of a driver that has just started."""
    unfinished = inventory.ids_where(State.COPYING, State.COPIED)
    return Activity(being_read=sources_of(inventory.volumes.values()), unfinished_copies=unfinished)


def started(inventory, activity):
    now = Situation(inventory, activity)
    return [(job.kind, job) for job in plan.jobs(inventory, activity) if job.ready(now)]


def test_nothing_leads_back_from_deletion_or_failure():
    for transition in states.TRANSITIONS.values():
        if {State.DELETED, State.WIPING, State.FAILED} & set(transition.sources):
            assert transition.target in (State.DELETED, State.WIPING, None)


@pytest.mark.parametrize("event", [Event.START_WIPE, Event.RELEASE])
def test_a_volume_that_is_not_deleted_cannot_be_wiped(event):
    with pytest.raises(WrongState, match="volume in the state ready"):
        states.after(event, Kind.VOLUME, State.READY)


@given(any_records(), some_ids, st.booleans())
def test_only_what_was_left_half_built_is_removed(found, building, writable):
    foreign = logical_volume("theirs", record("vol", 9, State.BUILDING).tags())
    inventory = inventory_of([*map(ours, found), foreign], writable=writable)
    removed = {change.volume.id for change in plan.changes(inventory, CLASSES, building, {})}
    assert removed == (
        {each.id for each in found if each.state is State.BUILDING} - building if writable else set()
    )


@given(any_records(), st.builds(Activity, some_ids, some_ids, some_ids, some_ids))
def test_no_job_harms_what_is_in_use(found, activity):
    inventory = inventory_of(map(ours, found))
    jobs = started(inventory, activity)
    for name, task in jobs:
        of = inventory.volumes[task.id].record
        assert task.key not in activity.running | activity.paused
        if name == "wipe":
            assert of.deleted
            assert of.id not in activity.being_read
        elif name == "clean-up":
            assert of.kind is Kind.TEMPORARY
            assert task.key == of.serves not in activity.unfinished_copies
        else:
            assert of.state in (State.COPYING, State.COPIED)
    wipes = [each.id for each in found if each.deleted and each.id in activity.running]
    assert [name for name, _ in jobs].count("wipe") <= (not wipes)


@given(any_records())
def test_after_any_crash_the_plans_end_with_only_whole_or_failed_volumes(found):
    now = {each.id: each for each in found}
    for _ in range(len(found) + 2):
        inventory = inventory_of(map(ours, now.values()))
        for change in plan.changes(inventory, CLASSES, set(), {}):
            del now[change.volume.id]
        inventory = inventory_of(map(ours, now.values()))
        copies = inventory.where(State.COPYING)
        for name, task in started(inventory, idle(inventory)):
            assert task.id not in [each.record.source for each in copies] or name == "copy"
            of = now.pop(task.id)
            if name == "copy":
                state = states.after(Event.FINISH_COPY, of.kind, of.state)
                now[of.id] = volume_tags.Record(of.id, state, "main", "linear", "zero")
    kept = {each.id for each in found if not (each.deleted or each.serves or each.state is State.BUILDING)}
    assert now.keys() == kept
    assert {each.state for each in now.values()} <= {State.READY, State.FAILED}


def test_the_smallest_wipe_that_can_start_goes_first():
    deleted = [ours(record("vol", n, State.DELETED), size_bytes=(n + 1) * EXTENT) for n in range(3)]
    ((_, task),) = started(inventory_of(deleted), Activity(being_read=frozenset(IDS[:1])))
    assert task.id == IDS[1]
    (task,) = plan.jobs(inventory_of(deleted), paused := Activity(paused=frozenset(IDS)))
    assert not task.ready(Situation(inventory_of(deleted), paused))


def test_a_group_s_own_changes_come_in_order_and_wait_for_a_missing_disk():
    classes = {"thin": storage_class(THIN | {"size": "8Mi"}), "mirror": storage_class(MIRROR, maxVolumes=1)}
    free, tags = [Run("a", 0, 20), Run("b", 0, 20)], {group_tags.unwiped_tag(Run("a", 0, 2), "mirror")}

    def due(failures, **trouble):
        inventory = inventory_of([ours(record("vol", 0, State.BUILDING))], "ab", free, tags, **trouble)
        return [type(change) for change in plan.changes(inventory, classes, set(), failures)]

    assert due({}) == [RemoveHalfBuilt, ReserveUnwiped, CreatePool, RecordLegs]
    assert CreatePool not in due({"pool": 40})
    assert CreatePool in due({"pool": 39})
    assert due({}, missing="b") == [RemoveHalfBuilt]
    assert due({}, writable=False) == []


def test_an_inactive_pool_is_activated_once_for_all_its_classes():
    pool = logical_volume("pool", segment_type="thin-pool", active=False)
    classes = dict.fromkeys("ab", storage_class(THIN))
    assert list(plan.changes(inventory_of([pool]), classes, set(), {})) == [ActivatePool(pool)]
