"""Snapshots, restores and clones across three nodes, and the objects that backup tools and operators make.
These drivers can activate volumes, so the events of a failed disk are tested here too."""

import shlex

import pytest

from csi_driver.kubernetes import events
from csi_driver.kubernetes.ledger.objects import SELECTED_NODE, SNAPSHOT_NODE
from tests import manual
from tests.cluster import burst, sanity, workloads
from tests.cluster.lab_nodes import LabNodes
from tests.cluster.plane import NAMESPACE, Plane, eventually
from tests.cluster.steps import (
    STOCK,
    crowd,
    figures,
    node_of,
    only,
    overview,
    published,
    ready_content,
    submit,
    take_snapshot,
)
from tests.cluster.workloads import marked
from tests.pools import GIB, MIB, MIRROR

NAMES = ("a", "b", "c")
VALUES = {
    "volumeGroup": "data",
    # The spare is for the temporary snapshots of copies.
    "classes": {
        "default": {"wipe": "none", "spare": "256Mi"},
        "safe": {"volumeGroup": "pair", "layout": MIRROR, "maxVolumes": 4, "wipe": "none"},
    },
    # So that a rebuild lasts long enough to be seen.
    "volumeGroups": {"pair": {"backgroundRate": "2Mi"}},
    "scheduler": {"enabled": True},
}
TOTAL = 2 * GIB
CLAIMS = "persistentvolumeclaims"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Plane(tmp_path_factory.mktemp("copies")) as plane:
        plane.start().add_snapshots()
        nodes = LabNodes(plane)
        for name in NAMES:
            nodes.add(name, {"data": [TOTAL + 256 * MIB], "pair": [64 * MIB] * 2}, blank=[64 * MIB])
        plane.install(VALUES)
        plane.kubectl("create", "namespace", "velero")
        yield plane, nodes


@pytest.fixture
def plane(cluster):
    plane, _ = cluster
    eventually(lambda: list(published(plane, "headroom").values()) == ["2Gi"] * len(NAMES), 300)
    yield plane
    burst.wait_until_empty(plane)
    # When the scheduler is turned off, its role can go before its pod does.
    is_off = not plane.list("pods", NAMESPACE, labelSelector="app.kubernetes.io/component=scheduler")
    assert not [
        each for each in plane.forbidden() if not (is_off and each[0].endswith(":headroom-scheduler"))
    ]


@pytest.fixture
def nodes(cluster):
    return cluster[1]


def snapshot_on(plane, node, name, size="16Mi"):
    """Of a new claim, which is NODE-NAME-0."""
    submit(plane, f"{node}-{name}", size, **only(node))
    node_of(plane, f"{node}-{name}")
    return take_snapshot(plane, name, f"{node}-{name}-0")


def restored_on(plane, name, snapshot, scheduler, size="16Mi"):
    plane.create(CLAIMS, workloads.restore(name, size, snapshot))
    plane.create("pods", workloads.pod(name, [name], scheduler))
    return node_of(plane, name)


def volume_of(plane, claim, namespace="default"):
    return eventually(lambda: plane.get(CLAIMS, claim, namespace)["spec"].get("volumeName"))


def counted(plane, node):
    row = figures(plane, node)
    return row["granted"] + row["reserved"]


def test_csi_sanity_passes_against_the_controller(plane, nodes, tmp_path):
    passed = sanity.passed_specs(nodes, "a", tmp_path)
    print(f"csi-sanity specs passed against the controller: {passed}")
    assert passed >= 64


def test_under_either_scheduler_a_copy_lands_on_its_source_s_node(plane):
    crowd(plane, "b")
    # Not a whole number of extents.
    snapshot_on(plane, "b", "monday", "10M")
    assert restored_on(plane, "ours", "monday", "headroom", "10M") == "b"
    assert restored_on(plane, "stock", "monday", STOCK, "10M") == "b"
    source = {"kind": "PersistentVolumeClaim", "name": "b-monday-0"}
    plane.create(CLAIMS, workloads.claim("clone", "10M", dataSource=source))
    plane.create("pods", workloads.pod("clone", ["clone"], STOCK))
    assert node_of(plane, "clone") == "b"


def test_a_retained_snapshot_is_not_taken_for_a_new_one_of_its_name(plane):
    old = snapshot_on(plane, "a", "nightly")["metadata"]["name"]
    plane.patch("volumesnapshotcontents", old, {"spec": {"deletionPolicy": "Retain"}})
    plane.kubectl("delete", "volumesnapshot", "nightly")
    snapshot_on(plane, "c", "nightly")
    # The old one is the last that the watches have seen.
    plane.patch("volumesnapshotcontents", old, {"metadata": {"labels": {"kept": "yes"}}})
    assert restored_on(plane, "first", "nightly", "headroom") == "c"
    plane.patch("volumesnapshotcontents", old, {"spec": {"deletionPolicy": "Delete"}})
    being_deleted = "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted=yes"
    plane.kubectl("annotate", "--overwrite", "volumesnapshotcontent", old, being_deleted)
    plane.kubectl("delete", "volumesnapshotcontent", old)
    assert restored_on(plane, "second", "nightly", "headroom") == "c"


def test_published_capacity_follows_a_snapshot_of_which_the_provisioner_knows_nothing(plane):
    snapshot_on(plane, "a", "counted")
    # The provisioner's default would take a minute for one of the two.
    eventually(lambda: published(plane, "headroom")["a"] == "2016Mi", 20)
    plane.kubectl("delete", "volumesnapshot", "counted")
    eventually(lambda: published(plane, "headroom")["a"] == "2032Mi", 20)


def test_velero_s_data_mover_backs_up_from_a_content_that_it_writes_itself(plane):
    crowd(plane, "b")
    original = snapshot_on(plane, "b", "velero-backup", "10M")
    handle, size = (original["status"][key] for key in ("snapshotHandle", "restoreSize"))
    moved = workloads.snapshot("upload", "") | {"spec": {"source": {"volumeSnapshotContentName": "upload"}}}
    plane.request("POST", "volumesnapshots", "", "velero", json=moved)
    spec = {key: original["spec"][key] for key in ("driver", "volumeSnapshotClassName", "deletionPolicy")}
    spec |= {
        "source": {"snapshotHandle": handle},
        "volumeSnapshotRef": {"namespace": "velero", "name": "upload"},
    }
    plane.create("volumesnapshotcontents", original | {"metadata": {"name": "upload"}, "spec": spec})
    plane.patch(
        "volumesnapshotcontents", original["metadata"]["name"], {"spec": {"deletionPolicy": "Retain"}}
    )
    plane.kubectl("delete", "volumesnapshot", "velero-backup")
    plane.kubectl("delete", "volumesnapshotcontent", original["metadata"]["name"])
    ready_content(plane, "upload", "velero")
    plane.request("POST", CLAIMS, "", "velero", json=workloads.restore("upload", size, "upload"))
    plane.request("POST", "pods", "", "velero", json=workloads.pod("upload", ["upload"], STOCK))
    assert eventually(lambda: plane.get("pods", "upload", "velero")["spec"].get("nodeName")) == "b"
    plane.delete("pods", "upload", "velero", gracePeriodSeconds=0)
    plane.kubectl("--namespace=velero", "delete", "pvc/upload", "volumesnapshot/upload")
    eventually(lambda: counted(plane, "b") == 12 * MIB)


def velero_claims(plane):
    selector = {"matchLabels": {"velero.io/dynamic-pv-restore": "default.target.x7"}}
    target = plane.create(CLAIMS, workloads.claim("target", "1200Mi", selector=selector))
    # Its DataDownload is of a kind that this cluster lacks, so the garbage collector leaves the claim alone.
    owner = {"apiVersion": "velero.io/v2alpha1", "kind": "DataDownload", "name": "x7", "uid": "x7"}
    return target, "velero", marked(workloads.claim("restore-x7", "1200Mi"), ownerReferences=[owner])


def cdi_claims(plane):
    source = {"apiGroup": "cdi.kubevirt.io", "kind": "VolumeImportSource", "name": "import"}
    target = plane.create(CLAIMS, workloads.claim("target", "1200Mi", dataSourceRef=source))
    return target, "default", workloads.claim(f"prime-{target['metadata']['uid']}", "1200Mi")


@pytest.mark.parametrize("claims", [velero_claims, cdi_claims])
def test_a_populator_s_two_claims_are_booked_once(plane, claims):
    target, namespace, filler = claims(plane)
    plane.create("pods", workloads.pod("user", ["target"]))
    node = eventually(lambda: burst.has_node(plane, "target"))
    assert counted(plane, node) == 1200 * MIB
    name = filler["metadata"]["name"]
    plane.request("POST", CLAIMS, "", namespace, json=marked(filler, annotations={SELECTED_NODE: node}))
    volume = volume_of(plane, name, namespace)
    assert counted(plane, node) == 1200 * MIB
    submit(plane, "beside", "800Mi", **only(node))
    assert node_of(plane, "beside") == node

    reference = {key: target["metadata"][key] for key in ("namespace", "name", "uid")}
    labels = target["spec"].get("selector", {}).get("matchLabels", {})
    plane.patch(
        "persistentvolumes", volume, {"metadata": {"labels": labels}, "spec": {"claimRef": reference}}
    )
    assert counted(plane, node) == 2000 * MIB
    plane.delete(CLAIMS, name, namespace)
    assert node_of(plane, "user") == node
    assert (volume_of(plane, "target"), counted(plane, node)) == (volume, 2000 * MIB)


def test_cloudnative_pg_recovers_data_and_wal_from_two_snapshots(plane):
    crowd(plane, "c")
    submit(plane, "pg-1", "20M", "10M", **only("c"))
    node_of(plane, "pg-1")
    for number in range(2):
        plane.create("volumesnapshots", workloads.snapshot(f"backup-{number}", f"pg-1-{number}"))
    for scheduler in ("headroom", STOCK):
        claims = [f"{scheduler}-data", f"{scheduler}-wal"]
        for number, size in enumerate(("20M", "10M")):
            ready_content(plane, f"backup-{number}")
            plane.create(CLAIMS, workloads.restore(claims[number], size, f"backup-{number}"))
        plane.create("pods", workloads.pod(f"{scheduler}-recovery", claims, scheduler))
        assert node_of(plane, f"{scheduler}-recovery") == "c"


def test_a_burst_of_100_pods_with_odd_claims_and_restores(plane, nodes):
    for node in NAMES:
        snapshot_on(plane, node, f"of-{node}", "8Mi")
    for claim in workloads.odd_claims():
        plane.create(CLAIMS, claim)
    plane.create(CLAIMS, marked(workloads.claim("squatter", "1e30"), annotations={SELECTED_NODE: "nowhere"}))
    # A restore can go to one node only, so none comes when the nodes are nearly full.
    restores = {f"pod-{n}-0": f"of-{NAMES[n % 3]}" for n in range(0, 70, 7)}
    sizes = burst.sizes_of(100, len(NAMES) * (TOTAL - 16 * MIB) - 120 * 2 * MIB)
    outcome = burst.run(plane, nodes, sizes, "headroom", patience_seconds=120, restores=restores)
    print(outcome)
    assert (outcome.bound, outcome.stuck, outcome.failed) == (100, 0, 0)
    assert not overview(plane)["unreadable"]


def test_a_claim_hears_once_of_its_lost_leg_and_of_the_rebuild(plane, nodes):
    def place(name, node, size="8Mi"):
        submit(plane, name, size, storage_class="headroom-safe", **only(node))
        assert node_of(plane, name) == node
        return volume_of(plane, f"{name}-0")

    def heard(claim):
        selector = f"involvedObject.name={claim},source=headroom"
        found = sorted(
            plane.list("events", fieldSelector=selector), key=lambda e: int(e["metadata"]["resourceVersion"])
        )
        return [(each["type"], each["reason"]) for each in found]

    def give_up(name):
        volume = place(name, "a")
        plane.patch("persistentvolumes", volume, {"spec": {"persistentVolumeReclaimPolicy": "Retain"}})
        plane.delete("pods", name, gracePeriodSeconds=0)
        plane.kubectl("delete", "pvc", f"{name}-0")
        return volume

    # The smallest is rebuilt last, and so waits long enough for its event.
    place("kept", "a", "4Mi")
    # Its record names a claim that is now another node's.
    released = give_up("reused")
    place("reused", "b")
    # And this one passes to a claim that its record does not name.
    passed_on = give_up("former")
    heir = plane.create(CLAIMS, workloads.claim("heir", "8Mi", "headroom-safe", volumeName=passed_on))
    reference = {key: heir["metadata"][key] for key in ("namespace", "name", "uid")}
    plane.patch("persistentvolumes", passed_on, {"spec": {"claimRef": reference}})

    probe = events.warning("Pod", ("default", "probe"), "probe", "Probe", "")
    with plane.refusing("events", "object.metadata.name.startsWith('headroom.')", probe):
        nodes.fail(nodes.disks["a"]["pair"][0])
        eventually(lambda: "cannot send the events of volume group pair" in nodes.log("driver"))
        eventually(lambda: figures(plane, "a", "safe")["available"] == 0)
    eventually(lambda: heard("kept-0") == heard("heir") == [("Warning", "LegLost")])
    assert "on node a: degraded: 1 of 2 legs" in plane.events("kept-0")

    command = manual.command("kubectl --namespace headroom exec", "replace missing /dev/sdd").partition(
        " -- "
    )[2]
    nodes.exec("a", *shlex.split(command.replace("/dev/sdd", nodes.blank["a"][0])))
    story = [("Warning", "LegLost"), ("Normal", "Rebuilding"), ("Normal", "VolumeWhole")]
    eventually(lambda: heard("kept-0") == story and heard("heir")[-1] == story[-1])
    assert heard("reused-0") == heard("former-0") == []
    uid = plane.get(CLAIMS, "kept-0")["metadata"]["uid"]
    written = [
        entry
        for entry in plane.audit()
        if f"/events/headroom.{uid}" in entry["requestURI"]
        if entry["responseStatus"]["code"] < 300
    ]
    assert len(written) == len(story)
    for volume in (released, passed_on):
        plane.patch("persistentvolumes", volume, {"spec": {"persistentVolumeReclaimPolicy": "Delete"}})


def test_without_our_scheduler_no_wrong_node_is_ever_tried(plane, nodes):
    plane.install(VALUES | {"scheduler": {"enabled": False}})
    eventually(lambda: "steers restores and clones ahead" in nodes.log("controller"))
    eventually(lambda: "--steer=late" not in str(plane.list("pods", NAMESPACE)))
    crowd(plane, "a")
    submit(plane, "source", "16Mi", scheduler=STOCK, **only("a"))
    node_of(plane, "source")
    take_snapshot(plane, "ahead", "source-0")
    before = burst.creates(nodes)
    plane.create(CLAIMS, workloads.restore("early", "16Mi", "ahead"))
    assert eventually(lambda: burst.has_node(plane, "early")) == "a"
    plane.create("pods", workloads.pod("early", ["early"], STOCK))
    assert node_of(plane, "early") == "a"
    plane.create(CLAIMS, workloads.restore("large", "2Gi", "ahead"))
    eventually(lambda: "its source is on a: class default needs 2Gi, and has 2000Mi" in plane.events("large"))
    assert burst.creates(nodes) - before == {"OK": 1}


def test_volumes_and_snapshots_move_with_their_disks_or_are_given_up_with_their_node(plane, nodes):
    for name, node in (("moved", "c"), ("gone", "b")):
        submit(plane, name, "16Mi", scheduler=STOCK, **only(node))
        node_of(plane, name)
    content = take_snapshot(plane, "before", "moved-0")["metadata"]["name"]
    take_snapshot(plane, "gone", "gone-0")
    plane.delete("nodes", "b")
    # As the pod garbage collector would, a minute later.
    plane.delete("pods", "gone", gracePeriodSeconds=0)
    plane.delete("pods", "", NAMESPACE, fieldSelector="spec.nodeName=b")
    nodes.replace("c", "d")
    eventually(lambda: "belongs to node c" in str(plane.list("leases", NAMESPACE)))
    assert "now on node" not in plane.events("moved-0")
    nodes.exec("d", "headroom", "import", *nodes.disks["c"]["data"], "--apply")

    eventually(lambda: "is now on node d" in plane.events("moved-0"))
    plane.create("pods", workloads.pod("moved", ["moved-0"], STOCK))
    assert node_of(plane, "moved") == "d"
    eventually(
        lambda: plane.get("volumesnapshotcontents", content)["metadata"].get("labels") == {SNAPSHOT_NODE: "d"}
    )
    assert counted(plane, "d") == 32 * MIB
    assert restored_on(plane, "found", "before", STOCK) == "d"
    assert take_snapshot(plane, "after", "moved-0")["status"]["snapshotHandle"].endswith(".d")
    plane.kubectl("delete", "volumesnapshot", "before", "after")
    eventually(lambda: "snap_" not in nodes.lvm("d", "lvs", "data"))

    volume = volume_of(plane, "gone-0")
    for each in ("volumesnapshot/gone", "pvc/gone-0", f"pv/{volume}"):
        plane.kubectl("delete", "--timeout=120s", each)
    assert not plane.list("volumesnapshotcontents")
