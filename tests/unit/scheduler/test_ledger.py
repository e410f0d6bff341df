"""What the ledger counts, and for how long."""

import contextlib
import threading

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from csi_driver.capacity.figures import round_up
from csi_driver.errors import Busy
from csi_driver.kubernetes.extender import extender, reservations
from csi_driver.kubernetes.ledger.objects import Pod
from tests import api_objects as api
from tests.api_objects import class_report, lease
from tests.pools import EXTENT, GIB, MIB
from tests.unit.scheduler.cluster import LONG_AGO, Cluster, fact_of, one_node


@given(st.permutations(range(3)))
def test_a_volume_counts_once_in_whatever_order_it_shows(order):
    cluster = one_node(api.claim("new", "99Mi", node="a"))
    steps = [
        lease("a", main=class_report(GIB, {"new": 100 * MIB})),
        api.volume("new", "100Mi", "a"),
        api.claim("new", "99Mi", node="a", bound=True),
    ]
    for step in order:
        cluster.put(steps[step])
        assert cluster.free() == 924 * MIB


def test_space_comes_back_when_the_driver_has_it_back():
    volume = api.volume("old", "100Mi", "a")
    cluster = one_node(volume, volumes={"old": 100 * MIB})
    cluster.remove(volume)
    assert cluster.free() == 924 * MIB
    cluster.put(lease("a", main=class_report(GIB)))
    assert cluster.free() == GIB


def test_growth_counts_until_it_is_refused():
    cluster = one_node(api.volume("old", "100Mi", "a"), volumes={"old": 100 * MIB})
    cluster.put(api.claim("old", "201Mi", bound=True))
    assert cluster.free() == 820 * MIB
    status = {"allocatedResourceStatuses": {"storage": "NodeResizeInfeasible"}}
    cluster.put(api.volume("old", "2Gi", "a"), api.claim("old", "2Gi", bound=True, status=status))
    assert cluster.free() == 924 * MIB


def test_a_snapshot_counts_once_from_when_it_is_asked_for():
    cluster = one_node(api.volume("old", "100Mi", "a"), volumes={"old": 100 * MIB})
    cluster.put(api.snapshot_content("snap", "old", "a", error={"message": "no room"}))
    assert cluster.free() == 924 * MIB
    cluster.put(api.snapshot_content("snap", "old", "a"))
    # With the extent that it must borrow until it is in the report.
    assert cluster.free() == 820 * MIB
    for step in (
        lease("a", main=class_report(GIB, {"old": 100 * MIB}, {"snap": 100 * MIB})),
        api.snapshot_content("snap", "old", "a", 100 * MIB),
    ):
        cluster.put(step)
        assert cluster.free() == 824 * MIB


def test_space_is_held_on_every_node_that_passed_until_the_choice_shows():
    cluster = one_node(lease("b", main=class_report(GIB)))
    assert cluster.extender.filter(cluster.submit("first", "600Mi"), ["a", "b"]) == {}
    assert cluster.refusals("424Mi", nodes="ab") == {}
    with pytest.raises(Busy, match="holds 600Mi for 1 claims"):
        cluster.refusals("600Mi", nodes="ab")
    cluster.put(api.claim("first0", "600Mi", node="a"))
    assert list(cluster.refusals("600Mi", nodes="ab")) == ["a"]


def test_a_call_that_depends_on_a_hold_waits_for_the_choice(monkeypatch):
    cluster = one_node(lease("b", main=class_report(GIB)))
    cluster.extender.filter(cluster.submit("first", "600Mi"), ["a", "b"])
    monkeypatch.setattr(extender, "WAIT_SECONDS", 60)
    threading.Timer(0.1, cluster.put, [api.claim("first0", "600Mi", node="b")]).start()
    assert list(cluster.refusals("600Mi", nodes="ab")) == ["b"]


def test_a_hold_ends_with_its_claim_or_its_time(monkeypatch):
    cluster = one_node()
    cluster.extender.filter(cluster.submit("first", GIB), ["a"])
    cluster.remove(api.claim("first0", GIB))
    assert cluster.extender.filter(cluster.submit("second", GIB), ["a"]) == {}
    monkeypatch.setattr(reservations, "EXPIRY_SECONDS", 0)
    assert cluster.refusals(GIB) == {}


@given(st.data())
def test_no_burst_overcommits_and_a_restart_gives_the_same_ledger(data):
    """Each pod goes to any node that passed, and the API and the reports show it after any delay."""
    total, limit = 40 * EXTENT, 5
    made = {node: {} for node in "abc"}
    placed = {node: [] for node in made}
    cluster, current, later = Cluster(), {}, []

    def show(item):
        current[fact_of(item)[:2]] = item
        cluster.put(item)

    def report_of(node):
        return lease(node, main=class_report(total, made[node], max_volumes=limit))

    def life(name, size, node):
        yield show(api.claim(name, size, node=node))
        made[node][name] = round_up(size, EXTENT)
        for step in data.draw(st.permutations(range(3))):
            items = report_of(node), api.volume(name, made[node][name], node)
            yield show([*items, api.claim(name, size, node=node, bound=True)][step])

    for node in made:
        show(report_of(node))
    pods = data.draw(st.lists(st.lists(st.integers(1, 20 * EXTENT), min_size=1, max_size=2), max_size=15))
    for number, sizes in enumerate(pods):
        for step in data.draw(st.lists(st.sampled_from(range(len(later))), max_size=8)) if later else ():
            next(later[step], None)
        pod = cluster.submit(f"pod{number}-", *sizes)
        try:
            passed = sorted(made.keys() - cluster.extender.filter(pod, list(made)).keys())
        except Busy:
            continue
        wanted = [round_up(size, EXTENT) for size in sizes]
        fits = [n for n in made if sum(placed[n] + wanted) <= total and len(placed[n] + wanted) <= limit]
        assert set(passed) <= set(fits)
        assert bool(passed) == bool(fits)
        if passed:
            node = data.draw(st.sampled_from(passed))
            placed[node] += wanted
            later += [life(key[1], size, node) for key, size in zip(pod.claims, sizes, strict=True)]
    restarted = Cluster(*data.draw(st.permutations(list(current.values()))))
    assert restarted.extender.ledger.nodes == cluster.extender.ledger.nodes


def test_a_claim_that_no_node_could_hold_is_not_booked():
    cluster = one_node(
        api.volume("old", "1Ti", "a"), api.claim("old", "1Ti", bound=True), volumes={"old": 100 * MIB}
    )
    cluster.put(api.claim("squatter", "1e30", node="a"))
    assert cluster.free() == 924 * MIB


def test_two_pods_hold_their_common_claim_once():
    cluster = one_node()
    first = cluster.submit("first", GIB)
    assert (
        cluster.extender.filter(first, ["a"])
        == cluster.extender.filter(Pod("second", first.claims), ["a"])
        == {}
    )
    # The second pod's hold outlasts the first pod's next try.
    assert cluster.extender.filter(first, ["elsewhere"])
    with pytest.raises(Busy, match="holds 1Gi for 1 claims"):
        cluster.refusals(1)


@given(st.permutations(range(4)), st.booleans())
def test_a_retained_snapshot_is_not_taken_for_the_new_one_of_its_name(order, names_are_readable):
    old, new = (api.snapshot_content("snap", "old", node, 100 * MIB) for node in "ab")
    old["metadata"] |= {"name": "retained", "creationTimestamp": "2020-01-01T00:00:00Z"}
    name = api.volume_snapshot("snap", new["metadata"]["name"]) if names_are_readable else new
    cluster = one_node()
    cluster.put(*([old, new, name, lease("b", main=class_report(GIB))][step] for step in order))
    source = {"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "snap"}
    assert list(cluster.refusals(1, nodes="ab", dataSource=source)) == ["a"]
    cluster.remove(old)
    assert list(cluster.refusals(1, nodes="ab", dataSource=source)) == ["a"]


def test_a_restore_that_the_provisioner_will_refuse_is_not_booked():
    cluster = one_node(api.snapshot_content("snap", "old", "a", 100 * MIB), snapshots={"snap": 100 * MIB})
    source = {"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "snap"}
    cluster.put(
        api.claim("small", 1, node="a", dataSource=source),
        api.claim("right", "100Mi", node="a", dataSource=source),
    )
    assert cluster.free() == 824 * MIB


def test_a_claim_that_never_gets_its_node_stops_blocking_others(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(extender.time, "monotonic", lambda: now[0])
    cluster = one_node()
    pod = cluster.submit("stuck", GIB)
    for seconds in range(0, 80, 10):
        now[0] = seconds
        assert cluster.extender.filter(pod, ["a"]) == {}
    assert "no node was written" in cluster.extender.filter(pod, ["a"])["a"]
    assert cluster.refusals(GIB) == {}
    now[0] += reservations.PENALTY_SECONDS
    assert cluster.extender.filter(pod, ["a"]) == {}


@pytest.mark.parametrize(
    ("source", "target", "borrowed"),
    [
        ({}, {}, 4),
        ({"spare": 4 * MIB}, {}, 0),
        ({"pool": "data/one"}, {"pool": "data/one"}, 0),
        ({"pool": "data/one"}, {"pool": "data/two"}, 100),
        ({"pool": "data/one", "spare": 40 * MIB}, {}, 60),
    ],
)
def test_what_a_clone_borrows_is_kept_free_in_its_source_s_class(source, target, borrowed):
    def cluster_with(free_mib):
        main = class_report((100 + free_mib) * MIB, {"old": 100 * MIB}, **source)
        old = api.claim("old", "100Mi", node="a", bound=True), api.volume("old", "100Mi", "a")
        other = api.storage_class("other", **{"class": "other"})
        return Cluster(lease("a", main=main, other=class_report(GIB, **target)), other, *old)

    clone = {"storage_class": "other", "dataSource": {"kind": "PersistentVolumeClaim", "name": "old"}}
    if borrowed:
        assert "that a copy borrows" in cluster_with(borrowed - 4).refusals("100Mi", **clone)["a"]
    cluster = cluster_with(borrowed)
    assert not cluster.refusals("100Mi", **clone)
    # Both before the scheduler's choice shows, and after it. Two clones borrow one after the other.
    with contextlib.suppress(Busy):
        assert cluster.extender.filter(cluster.submit("next", "4Mi"), ["a"])
    cluster.submit("probe", "100Mi", "100Mi", node="a", **clone)
    assert cluster.free() == 0


def test_volumes_that_a_long_report_leaves_out_count_once_and_so_does_their_growth():
    sizes = {f"v{number}": 4 * MIB for number in range(10)}
    whole = class_report(GIB, sizes, granted=40 * MIB)
    cut = msgspec.structs.replace(whole, volumes=whole.volumes[:2])
    cluster = Cluster(
        lease("a", main=cut), *(api.volume(name, "4Mi", "a", created=LONG_AGO) for name in sizes)
    )
    assert cluster.free() == 984 * MIB
    cluster.put(api.claim("v9", "24Mi", node="a", bound=True), api.volume("new", "100Mi", "a"))
    assert cluster.free() == 864 * MIB
    cluster.put(api.claim("v9", "1000Mi", node="a", bound=True))
    assert cluster.free() == 884 * MIB
