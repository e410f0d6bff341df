"""Which nodes pass, and what a refusal says."""

import pytest

from csi_driver.errors import Busy
from csi_driver.kubernetes import report
from csi_driver.kubernetes.extender import pending_claims
from csi_driver.kubernetes.ledger import cached
from csi_driver.kubernetes.ledger.objects import Pod
from csi_driver.metadata.ids import node_label
from tests import api_objects as api
from tests.api_objects import class_report, lease
from tests.pools import EXTENT, GIB, MIB
from tests.unit.scheduler.cluster import LONG_AGO, Cluster, one_node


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
    cluster.extender.fall_behind(cached.Lease)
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


def test_a_claim_gets_no_new_volume_while_one_is_reserved_for_it():
    cluster = Cluster(lease("a", main=class_report(GIB)), lease("b", main=class_report(GIB)))
    adopted = api.volume("probe0", "200Mi", "b")
    adopted["metadata"]["name"] = "adopted"
    del adopted["spec"]["claimRef"]["uid"]
    cluster.put(adopted)
    with pytest.raises(Busy, match="claim probe0 is not yet bound to adopted, which is reserved for it"):
        cluster.refusals("200Mi", nodes="ab")
    assert cluster.extender.filter(cluster.submit("other", "200Mi"), ["a", "b"]) == {}
    cluster.remove(adopted)
    assert cluster.refusals("200Mi", nodes="ab") == {}


def test_a_volume_of_an_earlier_claim_of_that_name_holds_no_claim_back():
    released = api.volume("probe0", "200Mi", "a")
    released["metadata"]["name"], released["spec"]["claimRef"]["uid"] = "released", "earlier"
    assert one_node(released).refusals("200Mi") == {}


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


def test_nor_does_a_claim_that_is_never_made():
    claim = api.claim("never", "4Mi", node="a")
    claim["metadata"]["managedFields"] = [{"time": LONG_AGO.isoformat()}]
    assert Cluster(*shared(claim)).refusals(1) == {}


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
        return pending_claims.event_of(
            cluster.extender, pod | {"status": {"conditions": [{"message": message}]}}
        )

    stock = "0/8 nodes are available: 8 node(s) did not have enough free storage."
    reasons = event("large", stock)["message"].split("; ")
    assert reasons[0] == "n7: class main needs 7500Mi, and has 7Gi of 7Gi free"
    assert reasons[5:] == ["2 more nodes are refused"]
    assert event("large", "Insufficient cpu") is event("small", stock) is event("unknown", stock) is None
    assert cluster.refusals("8Gi", nodes=["n8"]) == {}
