"""Which node a call goes to."""

from datetime import timedelta

import pytest

from csi_driver.errors import Unavailable, WrongState
from csi_driver.kubernetes.controller import actions, routes
from tests import api_objects as api
from tests.api_objects import class_report, lease
from tests.pools import GIB, MIB
from tests.unit.scheduler.cluster import LONG_AGO, Cluster

ID = f"{api.lv_name_of('v')}.a"
WITH, WITHOUT = class_report(GIB, {"v": 4 * MIB}), class_report(GIB)


def ledger_of(*items, **nodes):
    """A report in a list is stale."""
    leases = (
        lease(node, LONG_AGO + timedelta(minutes=1), main=each[0])
        if isinstance(each, list)
        else lease(node, main=each)
        for node, each in nodes.items()
    )
    return Cluster(*items, *leases).extender.ledger


def volume_on(node):
    item = api.volume("v", "4Mi", node)
    item["spec"]["csi"]["volumeHandle"] = ID
    return item


@pytest.mark.parametrize(
    ("recorded_on", "nodes", "expected"),
    [
        (None, {}, "a"),
        (None, {"a": WITHOUT, "b": WITHOUT}, "a"),
        ("a", {"a": WITH, "b": WITH}, "a"),
        # Imported, and its PersistentVolume has yet to follow.
        ("a", {"a": WITHOUT, "b": WITH}, "b"),
        ("a", {"a": [WITH], "b": WITH}, "b"),
        ("a", {"a": WITHOUT, "b": [WITH]}, "b"),
        # Its maker would say that it has no such volume, and so that it is deleted.
        ("b", {"a": WITHOUT}, "b"),
        ("b", {"a": [WITH]}, "b"),
        ("b", {"a": WITH, "b": WITH}, "b"),
    ],
)
def test_an_id_goes_to_the_node_that_has_it_though_that_is_down(recorded_on, nodes, expected):
    ledger = ledger_of(*([volume_on(recorded_on)] if recorded_on else []), **nodes)
    assert routes.holder_of(ledger, ID) == expected


def test_an_id_that_two_other_nodes_report_goes_nowhere():
    with pytest.raises(Unavailable, match="both b and c"):
        routes.holder_of(ledger_of(b=WITH, c=WITH), ID)
    assert routes.holder_of(ledger_of(a=WITH), "vol_x.a") is None


def test_a_snapshot_that_has_moved_is_labelled_and_then_found_while_its_node_is_silent():
    content = api.snapshot_content("s", "v", "a", 4 * MIB)
    moved = class_report(GIB, snapshots={"s": 4 * MIB})
    assert not list(actions.labels(ledger_of(content, a=moved)))
    (label,) = actions.labels(ledger_of(content, a=WITHOUT, b=moved))
    content["metadata"]["labels"] = dict.fromkeys(content["metadata"]["labels"], label.node)
    assert routes.holder_of(ledger_of(content, a=WITHOUT), content["status"]["snapshotHandle"]) == "b"


def test_a_node_cannot_answer_a_create_with_another_s_volume():
    routes.refuse_foreign(ledger_of(a=WITHOUT), ID, "a")
    routes.refuse_foreign(ledger_of(b=WITH), ID, "b")
    for ledger, id_ in (
        (ledger_of(a=WITH, b=WITH), ID),
        (ledger_of(a=WITH, b=WITHOUT), ID.replace(".a", ".b")),
        (ledger_of(volume_on("a"), b=WITH), ID),
    ):
        with pytest.raises(WrongState, match="not known to be its own"):
            routes.refuse_foreign(ledger, id_, "b")
