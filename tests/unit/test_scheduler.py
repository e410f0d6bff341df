"""The extender's answers, from objects as the API gives them."""

import threading
from datetime import UTC, datetime, timedelta

import httpx2 as httpx
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from csi_driver.capacity.figures import round_up
from csi_driver.cli.main import main
from csi_driver.errors import Busy
from csi_driver.scheduler import explaining, extender, facts, holds, objects, report, web
from csi_driver.scheduler.extender import KINDS, Extender
from csi_driver.scheduler.pods import Pod
from csi_driver.scheduler.scoring import Strategy
from csi_driver.volumes.ids import node_label
from tests import api_objects as api
from tests.api_objects import class_report, lease
from tests.pools import EXTENT, GIB, MIB

LONG_AGO = datetime.now(UTC) - timedelta(hours=1)


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(extender, "WAIT_SECONDS", 0)


def fact_of(item):
    spec = item.get("spec", {})
    if "volumeSnapshotRef" in spec:
        return facts.Snapshot, objects.snapshot_key_of(item), objects.snapshot(item)
    for sign, kind, read in (
        ("csi", facts.Volume, objects.volume),
        ("resources", facts.Claim, objects.claim),
        ("renewTime", facts.Lease, objects.lease),
    ):
        if sign in spec:
            return kind, objects.key_of(item), read(item)
    return facts.StorageClass, objects.key_of(item), objects.storage_class(item)


class Cluster:
    def __init__(self, *items, strategy=Strategy.SPREAD):
        self.extender = Extender(strategy)
        for kind in KINDS:
            self.extender.update(kind, {}, whole=True)
        self.put(api.storage_class("headroom"), *items)

    def put(self, *items):
        for kind, key, fact in map(fact_of, items):
            self.extender.update(kind, {key: fact})

    def remove(self, item):
        kind, key, _ = fact_of(item)
        self.extender.update(kind, {key: None})

    def submit(self, name, *sizes, **settings):
        self.put(*(api.claim(f"{name}{n}", size, **settings) for n, size in enumerate(sizes)))
        return Pod(name, tuple(("default", f"{name}{n}") for n in range(len(sizes))))

    def refusals(self, *sizes, nodes=("a",), **settings):
        return self.extender.filter(self.submit("probe", *sizes, **settings), list(nodes))

    def free(self, node="a"):
        return self.extender.ledger.nodes[node].accounts["main"].free_bytes


def one_node(*items, **settings):
    return Cluster(lease("a", main=class_report(GIB, **settings)), *items)


def test_claims_fit_together_to_the_byte_after_rounding():
    cluster = one_node()
    assert cluster.refusals("512Mi", "509Mi") == {}
    assert cluster.refusals("512Mi", 512 * MIB + 1) == {
        "a": "a: class main needs 1028Mi, and has 1Gi of 1Gi free"
    }


def test_a_filesystem_has_a_smallest_size_and_a_block_volume_has_none():
    cluster = one_node(api.storage_class("xfs", **{"csi.storage.k8s.io/fstype": "xfs"}))
    assert "needs 1200Mi" in cluster.refusals(1, 1, 1, 1, storage_class="xfs")["a"]
    assert cluster.refusals(1, 1, 1, 1, storage_class="xfs", volumeMode="Block") == {}


def test_the_volume_limit_counts_claims_in_flight():
    cluster = one_node(api.claim("coming", 1, node="a"), max_volumes=3, volumes={"old": EXTENT})
    assert cluster.refusals(1) == {}
    assert "has 2 of at most 3 volumes, and needs 2 more" in cluster.refusals(1, 1)["a"]


def test_a_node_that_can_create_nothing_is_out():
    cluster = Cluster(
        lease("a", main=class_report(GIB, obstacle="a disk is missing")),
        lease("b", LONG_AGO, main=class_report(GIB)),
        lease("c", other=class_report(GIB)),
        api.storage_class("named", **{"class": "main"}),
    )
    assert cluster.refusals(1, nodes="abcd", storage_class="named") == {
        "a": "a: class main can create nothing: a disk is missing",
        "b": "b: its driver has not reported for over 120 s",
        "c": "c: there is no class main",
        "d": "d: no Headroom driver has reported from it",
    }


def test_pods_without_new_claims_of_ours_pass_even_while_the_ledger_is_behind():
    cluster = Cluster(api.storage_class("theirs", "other.example"))
    cluster.extender.fall_behind(facts.Lease)
    assert cluster.refusals() == cluster.refusals(GIB, bound=True) == {}
    assert cluster.refusals(GIB, storage_class="theirs") == {}
    with pytest.raises(Busy, match="reading Leases"):
        cluster.refusals(GIB)


def test_an_unknown_claim_or_storage_class_is_never_taken_for_another_s():
    with pytest.raises(Busy, match="not yet seen claim new"):
        one_node().extender.filter(Pod("pod", (("default", "new"),)), ["a"])
    with pytest.raises(Busy, match="not yet seen the StorageClass"):
        one_node().refusals(1, storage_class="new")


def test_a_node_with_a_long_name_is_found():
    name = "n" * 60 + ".example.org"
    cluster = Cluster(lease(name, main=class_report(GIB)), api.volume("old", 100 * MIB, node_label(name)))
    cluster.put(api.claim("coming", 100 * MIB, node=name))
    assert "has 824Mi of 1Gi free" in cluster.refusals(GIB, nodes=[name])[name]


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
    for step in (
        api.snapshot_content("snap", "old", "a"),
        lease("a", main=class_report(GIB, {"old": 100 * MIB}, {"snap": 100 * MIB})),
        api.snapshot_content("snap", "old", "a", 100 * MIB),
    ):
        cluster.put(step)
        assert cluster.free() == 824 * MIB


@pytest.mark.parametrize(
    "source",
    [
        {"kind": "PersistentVolumeClaim", "name": "old"},
        {"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "snap"},
    ],
)
def test_a_copy_goes_to_its_source_and_is_as_large(source):
    cluster = Cluster(lease("a", main=class_report(GIB)), lease("b", main=class_report(GIB)))
    assert len(cluster.refusals(1, nodes="ab", dataSource=source)) == 2
    cluster.put(api.claim("old", "300Mi", bound=True), api.volume("old", "300Mi", "b"))
    cluster.put(api.snapshot_content("snap", "old", "b", 300 * MIB))
    assert cluster.refusals(1, nodes="ab", dataSource=source) == {
        "a": f"a: the source of claim probe0, {source['name']}, is on b"
    }
    assert "needs 600Mi, and has 424Mi" in cluster.refusals(1, 1, nodes="b", dataSource=source)["b"]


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
    monkeypatch.setattr(holds, "EXPIRY_SECONDS", 0)
    assert cluster.refusals(GIB) == {}


def shared(*items, volumes=None):
    """Two disks of 1 GiB."""
    used = sum((volumes or {}).values())
    mirror = class_report(GIB, available=GIB - used, legs=2, shares_with=("main",))
    report = lease("a", main=class_report(2 * GIB, volumes, shares_with=("mirror",)), mirror=mirror)
    return [report, api.storage_class("mirror", **{"class": "mirror"}), *items]


def test_classes_that_share_disks_take_one_pod_at_a_time():
    cluster = Cluster(*shared())
    assert cluster.extender.filter(cluster.submit("first", "100Mi"), ["a"]) == {}
    for step in ([], [api.claim("first0", "100Mi", node="a")], [api.volume("first0", "100Mi", "a")]):
        cluster.put(*step)
        with pytest.raises(Busy, match="one pod at a time"):
            cluster.refusals(1, storage_class="mirror")
    cluster.put(*shared(volumes={"first0": 100 * MIB}))
    assert cluster.refusals("924Mi", storage_class="mirror") == {}
    assert cluster.refusals("925Mi", storage_class="mirror")


def test_a_lost_volume_keeps_no_one_waiting():
    assert Cluster(*shared(api.volume("lost", "4Mi", "a", created=LONG_AGO))).refusals(1) == {}


def test_one_pod_s_claims_in_classes_that_share_disks_count_against_each_other():
    cluster = Cluster(*shared(api.claim("x", "1Gi"), api.claim("y", "512Mi", "mirror")))
    refusals = cluster.extender.filter(Pod("pod", (("default", "x"), ("default", "y"))), ["a"])
    assert (
        "class mirror needs 512Mi, and has 1Gi of 1Gi free, of which other classes may take 1Gi"
        in refusals["a"]
    )


def test_a_required_hint_has_its_own_figure_and_the_node_to_itself():
    fast, bad = api.storage_class("fast", hints="+diskTag=ssd"), api.storage_class("bad", hints="+colour=red")
    cluster = one_node(fast, bad, hinted={"+diskTag=ssd": report.Hinted(100 * MIB)})
    assert (
        "has 100Mi free under the hints '+diskTag=ssd'"
        in cluster.refusals("101Mi", storage_class="fast")["a"]
    )
    assert "'+colour=red' is not understood" in cluster.refusals(1, storage_class="bad")["a"]
    assert cluster.extender.filter(cluster.submit("first", "4Mi", storage_class="fast"), ["a"]) == {}
    for step in ([], [api.claim("first0", "4Mi", "fast", node="a")]):
        cluster.put(*step)
        with pytest.raises(Busy, match="one pod at a time"):
            cluster.refusals(1)


def test_a_node_that_a_required_hint_rules_out_says_why():
    cluster = one_node(hinted={"+near=@db": report.Hinted(obstacle="no such volume is on this node")})
    cluster.put(api.storage_class("near", hints="+near=@db"), api.storage_class("new", hints="+near=@new"))
    assert "cannot be used: no such volume" in cluster.refusals(1, storage_class="near")["a"]
    assert "has not reported for the hints '+near=@new'" in cluster.refusals(1, storage_class="new")["a"]


def test_a_pod_s_own_claims_need_disks_enough_to_keep_apart():
    cluster = one_node(hinted={"+apart=@kafka": report.Hinted(GIB, apart=(200 * MIB, 100 * MIB))})
    cluster.put(api.storage_class("member", hints="group=kafka +apart=@kafka"))
    cluster.put(api.storage_class("outsider", hints="+apart=@kafka"))
    for sizes in (["1Gi"], ["200Mi", "200Mi"], ["100Mi"] * 3):
        assert cluster.refusals(*sizes, storage_class="member") == {}
    assert cluster.refusals(1, 1, "101Mi", storage_class="member") == {
        "a": "a: class main needs separate disks for 3 volumes of up to 104Mi, "
        "and has them for 2 under the hints '+apart=@kafka'"
    }
    assert cluster.refusals(1, 1, 1, 1, storage_class="outsider") == {}


def test_a_pod_that_kube_scheduler_refused_by_itself_is_told_of_the_roomiest_nodes():
    cluster = Cluster(*(lease(f"n{n}", main=class_report(n * GIB)) for n in range(1, 9)))
    cluster.put(api.claim("large", "7500Mi"), api.claim("small", "1Gi"))

    def event(claim, message):
        pod = api.filter_arguments("pod", [claim], [])["Pod"]
        return explaining.event_of(cluster.extender, pod | {"status": {"conditions": [{"message": message}]}})

    stock = "0/8 nodes are available: 8 node(s) did not have enough free storage."
    reasons = event("large", stock)["message"].split("; ")
    assert reasons[0] == "n7: class main needs 7500Mi, and has 7Gi of 7Gi free"
    assert reasons[5:] == ["2 more nodes are refused"]
    assert event("large", "Insufficient cpu") is event("small", stock) is event("unknown", stock) is None
    assert cluster.refusals("8Gi", nodes=["n8"]) == {}


def three_nodes(strategy, *items):
    used = {"a": 400 * MIB, "b": 404 * MIB, "c": 0}
    leases = (lease(n, location=f"{n}.dc1", main=class_report(GIB, {n: size})) for n, size in used.items())
    return Cluster(*leases, *items, strategy=strategy)


def ranking(cluster, name="pod", size="300Mi", **settings):
    pod = cluster.submit(name, size, **settings)
    assert cluster.extender.filter(pod, list("abc")) == {}
    scores = cluster.extender.prioritize(pod, list("abc"))
    assert sorted(scores.values())[-2] < max(scores.values()) == 10
    return "".join(sorted(scores, key=scores.get, reverse=True))


def test_pack_prefers_the_fullest_and_spread_the_emptiest():
    assert ranking(three_nodes(Strategy.PACK)) == "bac"
    assert ranking(three_nodes(Strategy.SPREAD))[0] == "c"


def test_a_burst_is_spread_before_any_choice_shows():
    cluster = Cluster(*(lease(node, main=class_report(GIB)) for node in "abc"))
    assert {ranking(cluster, name)[0] for name in "xyz"} == set("abc")


@pytest.mark.parametrize("hints", ["location=b.dc1", "near=@db", f"near={api.lv_name_of('b')}.b"])
def test_a_wish_outweighs_the_strategy(hints):
    cluster = three_nodes(Strategy.SPREAD, api.storage_class("wish", hints=hints))
    cluster.put(api.storage_class("db", hints="group=db"), api.claim("member", 1, "db", node="b"))
    assert ranking(cluster, storage_class="wish")[0] == "b"


@given(st.data())
def test_no_burst_overcommits_and_a_restart_gives_the_same_books(data):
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


@pytest.fixture
def http():
    cluster = one_node(api.claim("pod-scratch", "2Gi"), api.claim("small", "1Gi"))
    with web.Server(("127.0.0.1", 0), cluster.extender) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        with httpx.Client(base_url=f"http://127.0.0.1:{server.server_port}", trust_env=False) as client:
            yield client
        server.shutdown()


def test_the_protocol(http):
    assert http.get("/readyz").status_code == 200
    arguments = api.filter_arguments("pod", ["small"], ["a", "b"])
    assert http.post("/filter", json=arguments).json() == {
        "NodeNames": ["a"],
        "FailedAndUnresolvableNodes": {"b": "b: no Headroom driver has reported from it"},
    }
    scores = http.post("/prioritize", json=arguments).json()
    assert scores == [{"Host": "a", "Score": 10}, {"Host": "b", "Score": 0}]
    arguments["Pod"]["spec"]["volumes"] = [
        {"name": "scratch", "ephemeral": {}},
        {"name": "x", "emptyDir": {}},
    ]
    assert "needs 2Gi" in http.post("/filter", json=arguments).json()["FailedAndUnresolvableNodes"]["a"]


def test_bad_requests_are_told_why(http):
    assert (
        "nodeCacheCapable" in http.post("/filter", json=api.filter_arguments("pod", [], None)).json()["Error"]
    )
    assert "not yet seen" in http.post("/filter", json=api.filter_arguments("pod", ["x"], [])).json()["Error"]
    for body in (b"", b"[]", b'{"Pod": {}}', b'{"NodeNames": ["\xff"]}'):
        assert "not an ExtenderArgs" in http.post("/filter", content=body).json()["Error"]
    assert http.post("/bind").status_code == http.get("/").status_code == 404


def test_a_bad_address_stops_the_start():
    result = CliRunner().invoke(main, ["scheduler", "--namespace=x", "--listen=9809"])
    assert result.exit_code == 1
    assert "--listen must be HOST:PORT" in result.output
