"""What the controller and the ledger make of volumes that are not where the API has them."""

from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from csi_driver.kubernetes.controller import strays
from csi_driver.kubernetes.controller.actions import Warn
from csi_driver.kubernetes.controller.strays import Abandon
from csi_driver.kubernetes.controller.swap import Swap
from csi_driver.kubernetes.ledger import objects
from csi_driver.kubernetes.report import Report
from csi_driver.kubernetes.reporter.lease import lease_of
from tests import api_objects as api
from tests.api_objects import class_report, lease
from tests.pools import GIB, MIB
from tests.unit.scheduler.cluster import LONG_AGO, Cluster

WITH = class_report(GIB, {"v": 100 * MIB}, group="data", complete=True)
WITHOUT = class_report(GIB, group="data", complete=True)
AWAY = class_report(0, obstacle="not on this node", group="data")
CUT = msgspec.structs.replace(WITH, volumes=(), complete=False)
CLAIM = api.claim("v", "100Mi", node="a", bound=True)


def volume(created=LONG_AGO, phase="Bound"):
    item = api.volume("v", "100Mi", "a", created=created)
    item["spec"]["csi"]["volumeAttributes"]["volumeGroup"] = "data"
    return item | {"status": {"phase": phase}}


def deleted(item, finalizer, **metadata):
    metadata |= {"deletionTimestamp": "2026-01-01T00:00:00Z", "finalizers": ["theirs", finalizer]}
    return item | {"metadata": item["metadata"] | metadata}


def reports(**by_node):
    """One in a list is stale."""
    return [
        lease(node, LONG_AGO + timedelta(minutes=30), main=each[0])
        if isinstance(each, list)
        else lease(node, main=each)
        for node, each in by_node.items()
    ]


def due(*items):
    ledger = Cluster(*items).extender.ledger
    return [*strays.of_volumes(ledger), *strays.of_snapshots(ledger)]


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ({"a": WITH}, None),
        ({"b": WITH}, Swap),
        ({"a": WITHOUT, "b": WITH}, Swap),
        ({"a": AWAY, "b": WITH}, Swap),
        ({"a": [WITH], "b": WITH}, Swap),
        ({"a": WITH, "b": WITH}, None),
        ({"a": CUT, "b": WITH}, None),
        ({"b": WITH, "c": WITH}, None),
        ({"b": [WITH]}, None),
        ({"a": WITHOUT}, Warn),
        ({"a": WITHOUT, "b": WITHOUT}, Warn),
        ({"a": WITHOUT, "b": [WITH]}, None),
        ({"a": [WITHOUT]}, None),
        ({"a": AWAY}, None),
        ({"a": CUT}, None),
        ({}, None),
        # An older driver's report, and a class that has been given another group.
        ({"a": class_report(GIB)}, None),
        ({"a": class_report(GIB, group="other", complete=True)}, None),
    ],
)
def test_a_volume_is_followed_or_called_lost_only_when_the_reports_are_clear(nodes, expected):
    actions = due(CLAIM, volume(), *reports(**nodes))
    assert list(map(type, actions)) == ([expected] if expected else [])
    assert all(each.node == "b" for each in actions if isinstance(each, Swap))


def test_a_new_volume_is_not_lost_though_the_node_s_clock_is_ahead():
    ahead = lease("a", datetime.now(UTC) + timedelta(seconds=100), main=WITHOUT)
    assert due(CLAIM, volume(created=None), ahead) == []


def test_a_volume_whose_class_is_not_configured_is_not_lost_and_is_followed():
    def classless(node):
        report = Report(node, "main", {"main": WITHOUT}, classless=(api.lv_name_of("v"),))
        return lease_of(report, datetime.now(UTC))

    assert due(CLAIM, volume(), classless("a")) == []
    assert [each.node for each in due(CLAIM, volume(), classless("b"))] == ["b"]


def test_a_volume_is_not_taken_from_under_a_claim_that_has_yet_to_be_bound():
    waiting = api.claim("v", "100Mi")
    assert due(waiting, volume(phase="Available"), *reports(b=WITH)) == []
    assert len(due(waiting, volume(phase="Released"), *reports(b=WITH))) == 1


def test_only_a_deleted_and_unused_volume_that_nobody_reports_is_abandoned():
    going = deleted(volume(phase="Released"), objects.PROVISIONER_FINALIZER)
    (action,) = due(going)
    assert (type(action), action.node, action.deletion.other_finalizers) == (Abandon, "a", ("theirs",))
    assert due(volume(phase="Released")) == []
    assert due(going, CLAIM) == []
    assert due(deleted(volume(), objects.PROVISIONER_FINALIZER)) == []
    for nodes in ({"a": [AWAY]}, {"b": [WITH]}):
        assert due(going, *reports(**nodes)) == []


def test_only_a_deleted_and_unused_snapshot_that_nobody_reports_is_abandoned():
    content = api.snapshot_content("s", "v", "a", MIB)
    going = deleted(content, objects.SNAPSHOTTER_FINALIZER, annotations={objects.SNAPSHOT_DELETED: "yes"})
    assert list(map(type, due(going))) == [Abandon]
    assert due(deleted(content, objects.SNAPSHOTTER_FINALIZER)) == []
    for nodes in ({"a": [AWAY]}, {"b": class_report(GIB, snapshots={"s": MIB})}):
        assert due(going, *reports(**nodes)) == []


@given(st.permutations(range(4)))
def test_an_imported_volume_counts_once_on_its_new_node_throughout_its_swap(order):
    items = [CLAIM, volume(created=None), *reports(a=WITHOUT, b=WITH)]
    cluster = Cluster(*(items[each] for each in order))
    moved = api.volume("v", "100Mi", "b")
    for step in (
        lambda: None,
        lambda: cluster.put(api.claim("v", "100Mi", node="b", bound=True)),
        lambda: cluster.remove(volume()),
        lambda: cluster.put(api.claim("v", "100Mi", node="b", bound=True, status={"phase": "Lost"})),
        lambda: cluster.put(moved),
    ):
        step()
        assert (cluster.free("a"), cluster.free("b")) == (GIB, 924 * MIB)


def test_a_lost_volume_takes_no_room_from_a_group_that_was_made_anew():
    assert Cluster(CLAIM, volume(), *reports(a=WITHOUT)).free() == GIB
    assert Cluster(CLAIM, volume(created=None), *reports(a=WITHOUT)).free() == 924 * MIB
