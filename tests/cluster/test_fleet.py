"""The manual's values for three kinds of node, from blank disks. The tests are one story, in order."""

import copy
import json

import pytest
from ruamel.yaml import YAML

from csi_driver import TOPOLOGY_KEY
from tests import manual
from tests.cluster.lab_nodes import LabNodes, in_guest
from tests.cluster.plane import NAMESPACE, Plane, eventually, run
from tests.cluster.steps import STOCK, figures, node_of, only, overview, published, refused, submit
from tests.pools import GIB, MIB

VALUES = YAML(typ="safe").load(manual.block("nodePools:"))
SSDS = [f"by-id/nvme-SAMSUNG_{number}" for number in range(2)]
HARD_DISKS = [f"by-id/ata-ST8000_{number}" for number in range(4)]
TAINT = {"key": "database", "value": "yes", "effect": "NoSchedule"}
# The layout of each node's classes.
CLAIMS = {
    ("pair", "db"): "raid1",
    ("pair", "fast"): "linear",
    ("mixed", "fast"): "linear",
    ("mixed", "archive"): "raid5",
    ("single", "fast"): "linear",
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Plane(tmp_path_factory.mktemp("fleet")) as plane:
        nodes = LabNodes(plane.start(like_gke=True))
        nodes.add("pair", {}, links=dict.fromkeys(SSDS, GIB))
        hard_disks = dict.fromkeys(HARD_DISKS, 576 * MIB)
        nodes.add("mixed", {}, {"disks": "mixed"}, links={SSDS[0]: 128 * MIB} | hard_disks)
        nodes.add("single", {}, {"disks": "one"}, links={"by-partlabel/headroom": 256 * MIB})
        nodes.add("other", {}, {"kubernetes.io/os": "windows"})
        for name in ("mixed", "other"):
            plane.patch("nodes", name, {"spec": {"taints": [TAINT]}})
        plane.install(VALUES)
        yield plane, nodes


@pytest.fixture
def plane(cluster):
    yield cluster[0]
    assert not cluster[0].forbidden()


@pytest.fixture
def nodes(cluster):
    return cluster[1]


def offering(plane, class_name):
    return {node for node, size in published(plane, f"headroom-{class_name}").items() if size != "0"}


def drivers(plane):
    pods = plane.list("pods", NAMESPACE, labelSelector="app.kubernetes.io/component=node")
    return {pod["metadata"]["name"]: pod["spec"].get("nodeName") for pod in pods}


def reporter(plane, node):
    """The pod that owns the node's report."""
    leases = (each for each in plane.list("leases", NAMESPACE) if each["spec"].get("holderIdentity") == node)
    return next((each["metadata"]["ownerReferences"][0]["name"] for each in leases), "")


def volume_of(plane, pod):
    name = plane.get("persistentvolumeclaims", f"{pod}-0")["spec"]["volumeName"]
    return plane.get("persistentvolumes", name)["spec"]["csi"]["volumeHandle"]


def place(plane, name, class_name, **spec):
    tolerations = [{"key": TAINT["key"], "operator": "Exists"}]
    storage_class = f"headroom-{class_name}"
    submit(plane, name, "24Mi", storage_class=storage_class, scheduler=STOCK, tolerations=tolerations, **spec)


def test_three_kinds_of_node_go_from_blank_disks_to_working_claims(plane, nodes):
    for name in ("db", "fast", "archive"):
        expected = {node for node, each in CLAIMS if each == name}
        eventually(lambda name=name, expected=expected: offering(plane, name) == expected, 300)
    for node, name in CLAIMS:
        place(plane, f"{node}-{name}", name, **(only(node) if name == "fast" else {}))
    for node, name in CLAIMS:
        assert node_of(plane, f"{node}-{name}") == node
        with nodes.mounted(node, volume_of(plane, f"{node}-{name}")) as path:
            in_guest(f"echo {name} >{path}/file")
    for node in ("pair", "mixed", "single"):
        layouts = nodes.lvm(node, "lvs", "--noheadings", "-o", "segtype").split()
        assert sorted(layouts) == sorted(layout for (each, _), layout in CLAIMS.items() if each == node)
    # In extents: the linear volume on the SSD, and a leg with its metadata on each hard disk.
    used = nodes.lvm("mixed", "pvs", "--noheadings", "-o", "pv_tags,pv_pe_alloc_count").splitlines()
    assert sorted(("ssd" in each, "hdd" in each, each.split()[-1]) for each in used) == [
        *[(False, True, "3")] * 4,
        (True, False, "6"),
    ]
    assert figures(plane, "single", "fast")["total"] == 252 * MIB
    assert "error" not in nodes.exec("single", "headroom", "check")


def test_nodes_without_a_driver_are_listed_if_the_account_may_see_them(plane, tmp_path):
    assert overview(plane)["nodesWithoutDriver"] == [{"name": "other", "taints": ["database=yes:NoSchedule"]}]
    assert "other, tainted database=yes:NoSchedule" in run("headroom", "cluster", env=plane.environment)

    kinds = "persistentvolumes,persistentvolumeclaims,pods,storageclasses,leases"
    plane.kubectl("create", "clusterrole", "viewer", "--verb=list", f"--resource={kinds}")
    snapshots = {"apiGroups": ["snapshot.storage.k8s.io"], "resources": ["*"], "verbs": ["list"]}
    change = json.dumps([{"op": "add", "path": "/rules/-", "value": snapshots}])
    plane.kubectl("patch", "clusterrole", "viewer", "--type=json", f"--patch={change}")
    account = "--serviceaccount=default:default"
    plane.kubectl("create", "clusterrolebinding", "viewer", "--clusterrole=viewer", account)
    kubeconfig = json.loads(plane.kubeconfig.read_text())
    kubeconfig["users"][0]["user"]["token"] = plane.kubectl("create", "token", "default").strip()
    (tmp_path / "viewer").write_text(json.dumps(kubeconfig))
    command = ("headroom", "cluster", f"--kubeconfig={tmp_path / 'viewer'}")
    assert json.loads(run(*command, "--json"))["nodesWithoutDriver"] is None
    assert "may not list nodes" in run(*command)


def test_a_changed_storage_class_is_refused_before_anything_changes_and_the_advice_works(plane):
    values = VALUES | {"storageClasses": {"headroom-db": {"writeBPS": "50Mi"}}}
    history = plane.helm("history", "headroom")
    with pytest.raises(AssertionError, match='writeBPS of headroom-db from "" to "50Mi"') as refusal:
        plane.install(values)
    assert plane.helm("history", "headroom") == history
    run("sh", "-ec", str(refusal.value).split("`")[1], env=plane.environment)
    plane.install(values)
    assert plane.get("storageclasses", "headroom-db")["parameters"]["writeBPS"] == "50Mi"
    with pytest.raises(AssertionError, match="kubectl delete storageclass headroom-db headroom-fast`"):
        plane.install(VALUES | {"storageClasses": {"headroom-fast": {"reclaimPolicy": "Retain"}}})
    plane.delete("storageclasses", "headroom-db")
    plane.install(VALUES)


def test_allowed_topologies_keep_a_claim_to_their_nodes(plane):
    allowed = [{"matchLabelExpressions": [{"key": TOPOLOGY_KEY, "values": ["single"]}]}]
    plane.install(VALUES | {"storageClasses": {"headroom-fast": {"allowedTopologies": allowed}}})
    place(plane, "allowed", "fast")
    place(plane, "astray", "fast", **only("pair"))
    assert node_of(plane, "allowed") == "single"
    refused(plane, "astray", "didn't find available persistent volumes to bind")
    plane.delete("pods", "astray", gracePeriodSeconds=0)


def test_a_change_to_one_pool_restarts_only_its_nodes_and_the_notes_tell_of_a_missing_secret(plane, tmp_path):
    def generations():
        workloads = plane.list("daemonsets", NAMESPACE) + plane.list("deployments", NAMESPACE)
        return {each["metadata"]["name"]: each["metadata"]["generation"] for each in workloads}

    values, before, earlier = copy.deepcopy(VALUES), drivers(plane), generations()
    classes = values["nodePools"][1]["classes"]
    classes["safe"] = classes["fast"] | {"encrypted": True, "maxVolumes": 4}
    notes = plane.install(values)
    eventually(lambda: offering(plane, "safe") == {"single"})
    assert {node for name, node in drivers(plane).items() if name in before} == {"pair", "mixed"}
    assert generations() == earlier | {"headroom-node-small": earlier["headroom-node-small"] + 1}

    assert "The Secret headroom/headroom-safe is missing" in notes
    (tmp_path / "passphrase.txt").write_text("words")
    (command,) = (line for line in notes.splitlines() if "create secret" in line)
    run("sh", "-ec", command, env=plane.environment, cwd=tmp_path)
    assert "Secret" not in plane.install(values)
    plane.patch("secrets", "headroom-safe", {"data": {"passphrase": None, "key": "eA=="}}, NAMESPACE)
    assert "has no key `passphrase`" in plane.install(values)


def test_a_node_that_changes_its_pool_never_has_two_drivers_and_keeps_its_volumes(plane, nodes):
    def is_waiting():
        pods = plane.list("pods", NAMESPACE, fieldSelector="spec.nodeName=")
        return any("anti-affinity" in str(pod["status"]) for pod in pods)

    def relabel(value, daemon_set):
        """The finalizer stands for a driver that is slow to end."""
        (old,) = (name for name, node in drivers(plane).items() if node == "pair")
        plane.patch("pods", old, {"metadata": {"finalizers": ["headroom.test/slow"]}}, NAMESPACE)
        plane.patch("nodes", "pair", {"metadata": {"labels": {"disks": value}}})
        eventually(is_waiting)
        assert [name for name, node in drivers(plane).items() if node == "pair"] == [old]
        plane.patch("pods", old, {"metadata": {"finalizers": None}}, NAMESPACE)
        eventually(lambda: reporter(plane, "pair").rpartition("-")[0] == daemon_set)
        for name in ("db", "fast"):
            with nodes.mounted("pair", volume_of(plane, f"pair-{name}")) as path:
                assert in_guest(f"cat {path}/file") == name

    before = figures(plane, "pair", "db")
    # This pool has no class `db`.
    relabel("one", "headroom-node-small")
    eventually(lambda: not offering(plane, "db") and "pair" in offering(plane, "fast"))
    relabel(None, "headroom-node")
    eventually(lambda: offering(plane, "db") == {"pair"})
    eventually(lambda: figures(plane, "pair", "db") == before)


def test_the_claims_of_a_group_that_is_given_up_are_told_and_can_be_made_anew(plane, nodes):
    (partition,), lost = nodes.blank["single"], volume_of(plane, "single-fast")
    # The nodes share a kernel, where the others' volumes would pass for traces of this node's group.
    for node in ("pair", "mixed"):
        nodes.lvm(node, "vgchange", "--activate=n", "data")
    in_guest(f"blkdiscard --force --zeroout {partition}")
    nodes.exec("single", "headroom", "forget-group", "data", "--apply")
    eventually(lambda: "its volume is no longer on node single" in plane.events("single-fast-0"), 180)
    assert "no longer on" not in plane.events("pair-fast-0")

    name = plane.get("persistentvolumeclaims", "single-fast-0")["spec"]["volumeName"]
    plane.delete("pods", "single-fast", gracePeriodSeconds=0)
    plane.kubectl("delete", "pvc", "single-fast-0")
    eventually(lambda: name not in [each["metadata"]["name"] for each in plane.list("persistentvolumes")])
    place(plane, "anew", "fast", **only("single"))
    assert node_of(plane, "anew") == "single"
    with nodes.mounted("single", volume_of(plane, "anew")) as path:
        assert in_guest(f"ls {path}") == "lost+found"
    assert volume_of(plane, "anew") != lost
