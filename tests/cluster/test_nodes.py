"""Three nodes with real drivers and sidecars, under the chart's own flags and accounts."""

import json
import random

import pytest

from csi_driver.kubernetes.ledger.objects import SELECTED_NODE
from tests import manual
from tests.cluster import burst, workloads
from tests.cluster.nodes import Nodes
from tests.cluster.plane import CHART, NAMESPACE, Plane, eventually, run
from tests.cluster.steps import STOCK, figures, grow, node_of, only, overview, published, refused, submit
from tests.manual import ROOT
from tests.pools import GIB, MIB, striped

# The last release before node pools.
RELEASED = "01c1838"
NAMES = ("a", "b", "c")
LINEAR = {"layout": {"type": "linear"}, "wipe": "none"}
VALUES = {
    "volumeGroup": "data",
    "classes": {
        "default": {"wipe": "none"},
        "few": LINEAR | {"volumeGroup": "small", "maxVolumes": 2},
        # These two share their disks.
        "plain": LINEAR | {"volumeGroup": "both"},
        "striped": {"volumeGroup": "both", "layout": {"type": "striped", "stripes": 2}, "wipe": "none"},
        # These have a share each of one group.
        "half": LINEAR | {"volumeGroup": "split", "share": "50%"},
        "wide": {"volumeGroup": "split", "share": "30%", "layout": striped("striped", 2), "wipe": "none"},
        "rest": LINEAR | {"volumeGroup": "split"},
    },
    "storageClasses": {
        "xfs": {"class": "default", "fsType": "xfs"},
        "kafka": {"class": "default", "hints": "group=kafka +apart=@kafka"},
        "only-b": {"class": "default", "hints": "+location=b.dc1"},
        "rather-b": {"class": "default", "hints": "location=b.dc1"},
        "by-kafka": {"class": "default", "hints": "+near=@kafka"},
    },
    "node": {"location": "$(NODE_NAME).dc1"},
    "scheduler": {"enabled": True, "strategy": "pack"},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """It has no snapshot CRDs."""
    with Plane(tmp_path_factory.mktemp("nodes")) as plane:
        nodes = Nodes(plane.start())
        split = {"split": [5 * GIB, 5 * GIB]}
        nodes.add("a", split | {"data": [GIB], "small": [GIB]})
        nodes.add("b", split | {"data": [GIB], "both": [200 * MIB, 200 * MIB]})
        nodes.add("c", split | {"data": [GIB // 2, GIB // 2], "both": [200 * MIB, 200 * MIB]})
        plane.install(VALUES)
        yield plane, nodes


@pytest.fixture
def plane(cluster):
    plane, _ = cluster
    eventually(lambda: list(published(plane, "headroom").values()) == ["1Gi"] * len(NAMES))
    eventually(lambda: plane.get("leases", "headroom-scheduler", NAMESPACE))
    yield plane
    burst.wait_until_empty(plane)
    assert not plane.forbidden()


@pytest.fixture
def nodes(cluster):
    return cluster[1]


def test_each_node_publishes_each_class(plane):
    eventually(lambda: published(plane, "headroom-few") == {"a": "1Gi", "b": "0", "c": "0"})
    eventually(lambda: published(plane, "headroom-striped") == {"a": "0", "b": "400Mi", "c": "400Mi"})


def test_the_stock_scheduler_follows_the_published_capacity(plane, nodes):
    submit(plane, "first", "999Mi", storage_class="headroom-few", scheduler=STOCK)
    assert node_of(plane, "first") == "a"
    assert nodes.lvm("a", "lvs", "--noheadings", "--units=m", "-o", "lv_size").split() == ["1000.00m"]
    eventually(lambda: published(plane, "headroom-few")["a"] == "24Mi")
    submit(plane, "second", "100Mi", storage_class="headroom-few", scheduler=STOCK)
    refused(plane, "second", "did not have enough free storage")

    plane.delete("pods", "first", gracePeriodSeconds=0)
    plane.delete("persistentvolumeclaims", "first-0")
    assert node_of(plane, "second") == "a"
    assert nodes.lvm("a", "lvs", "--noheadings", "--units=m", "-o", "lv_size").split() == ["100.00m"]


def test_a_pod_without_claims_passes(plane):
    submit(plane, "bare")
    assert node_of(plane, "bare") in NAMES


def test_claims_must_fit_together_after_rounding_and_the_refusal_says_so(plane):
    submit(plane, "over", "511Mi", "513Mi")
    refused(plane, "over", "b: class default needs 1028Mi, and has 1Gi of 1Gi free")
    submit(plane, "exact", "511Mi", "512Mi", **only("b"))
    assert node_of(plane, "exact") == "b"
    submit(plane, "floor", *["1Mi"] * 4, storage_class="xfs")
    refused(plane, "floor", "needs 1200Mi")
    assert len(plane.list("persistentvolumes")) == 2


def test_a_claim_that_never_reaches_the_extender_is_explained_too(plane):
    submit(plane, "huge", "2Gi")
    refused(plane, "huge", "did not have enough free storage")
    eventually(
        lambda: "b: class default needs 2Gi, and has 1Gi of 1Gi" in plane.kubectl("describe", "pod/huge")
    )


def test_the_volume_limit_holds_and_a_waiting_pod_gets_the_slot_that_is_freed(plane):
    submit(plane, "one", "4Mi", storage_class="headroom-few")
    submit(plane, "two", "4Mi", "4Mi", storage_class="headroom-few")
    refused(plane, "two", "a: class few has 1 of at most 2 volumes, and needs 2 more")
    node_of(plane, "one")
    plane.delete("pods", "one", gracePeriodSeconds=0)
    plane.delete("persistentvolumeclaims", "one-0")
    assert node_of(plane, "two") == "a"


def test_growth_counts_before_the_node_has_done_it(plane, nodes):
    submit(plane, "grown", "100Mi", **only("a"))
    node_of(plane, "grown")
    with nodes.paused(*nodes.running("resizer")):
        grow(plane, "grown-0", "901Mi")
        submit(plane, "late", "200Mi", **only("a"))
        refused(plane, "late", "needs 200Mi, and has 120Mi of 1Gi free")
        assert figures(plane, "a")["reserved"] == 804 * MIB
    eventually(lambda: figures(plane, "a")["granted"] == 904 * MIB)
    assert figures(plane, "a")["reserved"] == 0


def test_growth_that_cannot_fit_is_not_counted_and_the_claim_says_what_to_do(plane):
    submit(plane, "greedy", "100Mi", **only("a"))
    node_of(plane, "greedy")
    grow(plane, "greedy-0", "1Ti")
    eventually(lambda: f"Lower the request to at most {GIB} bytes" in plane.events("greedy-0"))
    submit(plane, "next", "924Mi", **only("a"))
    assert node_of(plane, "next") == "a"


def test_no_pod_is_evicted_for_one_whose_claims_would_not_fit(plane):
    def hungry(name, *sizes, **spec):
        claims = [f"{name}-{number}" for number in range(len(sizes))]
        for claim, size in zip(claims, sizes, strict=True):
            plane.create("persistentvolumeclaims", workloads.claim(claim, size))
        pod = workloads.pod(name, claims, **only("a"), **spec)
        pod["spec"]["containers"][0]["resources"] = {"requests": {"cpu": "40"}}
        plane.create("pods", pod)

    def evicted():
        return "deletionTimestamp" in plane.get("pods", "victim")["metadata"]

    plane.kubectl("create", "priorityclass", "urgent", "--value=1000")
    hungry("victim")
    node_of(plane, "victim")
    hungry("too-large", "600Mi", "600Mi", priorityClassName="urgent")
    refused(plane, "too-large", "Insufficient cpu")
    assert not evicted()
    hungry("fitting", "400Mi", "400Mi", priorityClassName="urgent")
    eventually(evicted)
    plane.delete("pods", "victim", gracePeriodSeconds=0)
    assert node_of(plane, "fitting") == "a"


def test_two_pods_share_one_new_claim_that_fills_a_node(plane, nodes):
    before = burst.creates(nodes)
    plane.create("persistentvolumeclaims", workloads.claim("shared", "1Gi"))
    for pod in ("one", "two"):
        plane.create("pods", workloads.pod(pod, ["shared"], **only("b")))
    assert node_of(plane, "one") == node_of(plane, "two") == "b"
    assert "Headroom" not in plane.events("two")
    assert burst.creates(nodes) - before == {"OK": 1}


def test_the_cluster_s_figures_and_its_pending_claims_are_shown(plane):
    submit(plane, "grown", "99Mi", **only("a"))
    node_of(plane, "grown")
    grow(plane, "grown-0", "300Mi")
    submit(plane, "pair", "600Mi", "600Mi")
    submit(plane, "homeless", "4Mi", **only("nowhere"))
    plane.create("persistentvolumeclaims", workloads.claim("unused", "4Mi"))
    plane.create("persistentvolumeclaims", workloads.claim("misspelt", "4Mi", "headrom"))
    refused(plane, "homeless", "didn't match")
    eventually(lambda: figures(plane, "a")["granted"] == 300 * MIB)
    row = figures(plane, "a")
    assert (row["total"], row["available"], row["reserved"]) == (GIB, 724 * MIB, 0)
    pending = {each["name"]: each for each in overview(plane)["pending"]}
    assert pending.keys() == {"pair-0", "pair-1", "homeless-0", "unused", "misspelt"}
    assert pending["pair-0"]["refusals"]["a"] == "class default needs 1200Mi, and has 724Mi of 1Gi free"
    assert "didn't match Pod's node affinity/selector" in pending["homeless-0"]["reason"]
    assert pending["unused"]["reason"] == "it fits on 3 of 3 nodes, and waits for a pod that uses it"
    assert pending["misspelt"]["reason"] == "there is no StorageClass headrom"
    text = run("headroom", "cluster", env=plane.environment)
    assert "a default 1.00 GiB 300.00 MiB 724.00 MiB 0 B 1" in " ".join(text.split())
    assert "default/pair-1 (600.00 MiB of headroom) is Pending: it fits on no node, together with" in text


def test_classes_that_share_disks_take_one_pod_at_a_time(plane, nodes):
    before = burst.creates(nodes)
    pods = [f"shared{number}" for number in range(6)]
    for number, pod in enumerate(pods):
        submit(plane, pod, "160Mi", storage_class=("headroom-striped", "headroom-plain")[number % 3 == 2])
    eventually(lambda: len(plane.list("persistentvolumes")) == 4)
    eventually(lambda: published(plane, "headroom-plain") == {"a": "0", "b": "80Mi", "c": "80Mi"})
    assert burst.creates(nodes) - before == {"OK": 4}


def test_a_broker_s_volumes_go_to_a_node_that_can_keep_them_apart(plane, nodes):
    before = burst.creates(nodes)
    submit(plane, "three", *["100Mi"] * 3, storage_class="kafka")
    refused(
        plane,
        "three",
        "c: class default needs separate disks for 3 volumes of up to 100Mi, and has them for 2",
    )
    submit(plane, "broker", "100Mi", "100Mi", storage_class="kafka")
    assert node_of(plane, "broker") == "c"
    assert (
        nodes.lvm("c", "pvs", "--noheadings", "-o", "pv_used", "-S", "vg_name=data").split()
        == ["100.00m"] * 2
    )
    # Packing alone would choose c for both.
    submit(plane, "one", "100Mi", storage_class="kafka")
    submit(plane, "two", "100Mi", storage_class="kafka")
    assert {node_of(plane, "one"), node_of(plane, "two")} == {"a", "b"}
    assert burst.creates(nodes) - before == {"OK": 4}


def test_hints_choose_the_node(plane):
    submit(plane, "member", "500Mi", storage_class="kafka", **only("a"))
    node_of(plane, "member")
    for storage_class, node in (("rather-b", "b"), ("only-b", "b"), ("by-kafka", "a")):
        submit(plane, storage_class, "4Mi", storage_class=storage_class)
        assert node_of(plane, storage_class) == node
    submit(plane, "astray", "4Mi", storage_class="only-b", **only("c"))
    refused(plane, "astray", "+location=b.dc1 is not met: this node's location is c.dc1")


def test_an_adopted_volume_is_bound_and_counts_once(plane, nodes):
    nodes.lvm("b", "lvcreate", "--activate=n", "--zero=n", "--size=200m", "--name=old", "data")
    options = ("--as=block", "--claim=default/old", "--apply")
    plane.kubectl("create", "-f-", input=nodes.exec("b", "headroom", "adopt", "data/old", *options))
    volume = plane.list("persistentvolumes")[0]["metadata"]["name"]
    plane.patch("persistentvolumes", volume, {"spec": {"persistentVolumeReclaimPolicy": "Delete"}})
    submit(plane, "fresh", "4Mi", **only("b"))
    node_of(plane, "fresh")
    # The scheduler may see the pod before Kubernetes has bound its claim.
    with plane.paused("kube-controller-manager"):
        plane.create("persistentvolumeclaims", workloads.claim("old", "200Mi", volumeMode="Block"))
        plane.create("pods", workloads.pod("old", ["old"]))
        refused(plane, "old", f"claim old is not yet bound to {volume}, which is reserved for it")
    assert node_of(plane, "old") == "b"
    assert plane.get("persistentvolumeclaims", "old")["spec"]["volumeName"] == volume
    submit(plane, "large", "500Mi", "500Mi", **only("b"))
    refused(plane, "large", "has 820Mi of 1Gi free")


def test_a_clone_goes_to_its_source_s_node(plane):
    submit(plane, "full", "900Mi", **only("a"))
    submit(plane, "source", "100Mi", **only("c"))
    assert (node_of(plane, "full"), node_of(plane, "source")) == ("a", "c")
    source = {"kind": "PersistentVolumeClaim", "name": "source-0"}
    plane.create("persistentvolumeclaims", workloads.claim("clone", "100Mi", dataSource=source))
    plane.create("pods", workloads.pod("clone", ["clone"], **only("a")))
    refused(plane, "clone", "a: the source of claim clone, source-0, is on c")
    assert SELECTED_NODE not in plane.get("persistentvolumeclaims", "clone")["metadata"].get(
        "annotations", {}
    )


def test_a_burst_is_placed_without_a_failure_through_restarts(plane, nodes):
    def restart():
        nodes.kill("extender")
        nodes.kill("driver", "a")

    outcome = burst.run(plane, nodes, burst.sizes_of(30, len(NAMES) * GIB), "headroom", restart)
    assert (outcome.bound, outcome.stuck, outcome.failed) == (30, 0, outcome.unavailable)


def test_a_burst_of_mixed_classes_fills_their_shares_without_a_failure(plane, nodes):
    pods = []
    for name, gib, count in (("half", 5, 34), ("wide", 3, 33), ("rest", 2, 33)):
        of = f"headroom-{name}"
        eventually(lambda of=of, gib=gib: published(plane, of) == dict.fromkeys(NAMES, f"{gib}Gi"))
        pods += [(each, of) for each in burst.sizes_of(count, len(NAMES) * gib * GIB, seed=gib)]
    random.Random(0).shuffle(pods)
    sizes, classes = zip(*pods, strict=True)
    outcome = burst.run(plane, nodes, sizes, "headroom", classes=classes)
    print(outcome)
    assert (outcome.bound, outcome.stuck, outcome.failed) == (100, 0, 0)
    free = [nodes.lvm(node, "vgs", "--noheadings", "-o", "vg_free_count", "split") for node in NAMES]
    assert sum(map(int, free)) * 4 * MIB <= 0.1 * len(NAMES) * 10 * GIB


def test_a_changed_configuration_reaches_every_node(plane):
    classes = VALUES["classes"] | {"plain": VALUES["classes"]["plain"] | {"quota": "100Mi"}}
    plane.install(VALUES | {"classes": classes})
    eventually(lambda: published(plane, "headroom-plain") == {"a": "0", "b": "100Mi", "c": "100Mi"})


def test_volumes_follow_their_disks_from_a_lost_node(plane, nodes):
    submit(plane, "lost", "100Mi", "200Mi", **only("c"))
    node_of(plane, "lost")
    disks = nodes.lvm("c", "vgs", "--noheadings", "-o", "pv_name", "data").split()
    nodes.replace("c", "d")
    eventually(lambda: not plane.get("leases", "c", NAMESPACE))
    given_up = plane.get("persistentvolumeclaims", "lost-1")["spec"]["volumeName"]
    plane.kubectl("delete", "pvc", "lost-1")
    plane.kubectl("delete", "--timeout=120s", "pv", given_up)
    eventually(lambda: "belongs to node c" in str(plane.list("leases", NAMESPACE)))
    nodes.exec("d", "headroom", "import", *disks, "--apply")
    eventually(lambda: published(plane, "headroom") == {"a": "1Gi", "b": "1Gi", "d": "724Mi"})
    eventually(lambda: "is now on node d" in plane.events("lost-0"))
    plane.create("pods", workloads.pod("found", ["lost-0"]))
    assert node_of(plane, "found") == "d"
    assert len(plane.list("persistentvolumes")) == 1

    # The volume that was given up is in no object, and still counts.
    submit(plane, "large", "400Mi", "400Mi", **only("d"))
    refused(plane, "large", "has 724Mi of 1Gi free")
    plane.delete("pods", "found", gracePeriodSeconds=0)
    plane.delete("persistentvolumeclaims", "lost-0")
    assert node_of(plane, "large") == "d"
    nodes.lvm("d", "lvremove", "--yes", "--select", "lv_size=200m")


def test_the_manual_s_helm_commands_work(cluster, tmp_path):
    # Not the fixture that checks the accounts: an uninstall takes their rights before their pods have ended.
    plane, _ = cluster

    def follow(start):
        # These nodes see this machine's /dev, so no disk may be named.
        command = manual.command(start, lacking="volumeGroups")
        return run("sh", "-ec", command, env=plane.environment, cwd=tmp_path)

    (tmp_path / "charts").symlink_to(CHART.parent)
    (tmp_path / "values.yaml").write_text(manual.block("postgres:"))
    follow("helm uninstall")
    eventually(lambda: not plane.list("pods", NAMESPACE) and not published(plane, "headroom"))
    notes = follow("helm install")
    eventually(lambda: published(plane, "headroom") == dict.fromkeys("abd", "1Gi"))
    table = run("sh", "-ec", notes[notes.rindex("kubectl") :], env=plane.environment)
    assert ["a", "headroom", "1Gi"] in [line.split() for line in table.splitlines()]
    follow("helm upgrade")
    eventually(lambda: published(plane, "postgres") == dict.fromkeys("abd", "0"))


def test_the_released_chart_is_upgraded_to_pools_with_none_of_the_new_defaults(cluster, tmp_path):
    def drivers():
        pods = plane.list("pods", NAMESPACE, labelSelector="app.kubernetes.io/component=node")
        return sorted(
            (pod["spec"].get("nodeName", ""), pod["metadata"]["ownerReferences"][0]["name"])
            for pod in pods
            if "initContainers" in pod["spec"]
        )

    plane, _ = cluster
    first, *others = names = [node["metadata"]["name"] for node in plane.list("nodes")]
    fetch = f"git cat-file -e {RELEASED} || git fetch --quiet --unshallow"
    run("sh", "-ec", f"{fetch}; git archive {RELEASED} charts | tar -x -C {tmp_path}", cwd=ROOT)
    plane.helm("uninstall", "headroom")
    eventually(lambda: not plane.list("pods", NAMESPACE) and not published(plane, "headroom"))
    plane.install({"volumeGroup": "data", "scheduler": {"enabled": True}}, tmp_path / "charts/headroom")
    eventually(lambda: published(plane, "headroom") == dict.fromkeys(names, "1Gi"))

    classes = {"default": LINEAR | {"volumeGroup": "data", "quota": "100Mi"}}
    pools = [{"name": "first", **only(first), "classes": classes}]
    plane.install({"nodePools": pools}, CHART, "--reuse-values")
    assert "resizer" not in json.loads(plane.helm("get", "values", "headroom", "--all", "--output=json"))
    expected = [(first, "headroom-node-first"), *((name, "headroom-node") for name in others)]
    eventually(lambda: drivers() == expected)
    eventually(lambda: published(plane, "headroom") == dict.fromkeys(others, "1Gi") | {first: "100Mi"})
