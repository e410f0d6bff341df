"""The controller between three real drivers and the stock sidecars: routing, trust and admission."""

import json
import signal

import grpc
import pytest

from csi_driver import DRIVER_NAME, TOPOLOGY_KEY
from csi_driver.kubernetes import keys, report
from csi_driver.kubernetes.ledger.objects import SELECTED_NODE
from csi_proto import csi_pb2 as csi
from csi_proto import csi_pb2_grpc
from tests.cluster import burst, workloads
from tests.cluster.nodes import Nodes
from tests.cluster.plane import NAMESPACE, Plane, eventually, run
from tests.cluster.steps import STOCK, crowd, grow, node_of, only, overview, published, submit
from tests.pools import GIB, MIB

NAMES = ("a", "b", "c")
TOTAL = 8 * GIB
VALUES = {"volumeGroup": "data", "classes": {"default": {"wipe": "none"}}, "scheduler": {"enabled": True}}
CLAIMS = "persistentvolumeclaims"
RAW = [{"block": {}, "access_mode": {"mode": "SINGLE_NODE_WRITER"}}]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Plane(tmp_path_factory.mktemp("controller")) as plane:
        nodes = Nodes(plane.start())
        for name in NAMES:
            nodes.add(name, {"data": [TOTAL]})
        plane.install(VALUES)
        yield plane, nodes


@pytest.fixture
def plane(cluster):
    plane, nodes = cluster
    eventually(lambda: published(plane, "headroom", "maximumVolumeSize") == dict.fromkeys(NAMES, "8Gi"))
    eventually(lambda: overview(plane)["controllers"] == 2 and not overview(plane)["unreachable"])
    yield plane
    burst.wait_until_empty(plane)
    assert [sizes_on(nodes, name) for name in NAMES] == [[]] * len(NAMES)


@pytest.fixture
def nodes(cluster):
    return cluster[1]


@pytest.fixture
def controller(plane, nodes):
    with grpc.insecure_channel(nodes.controller_endpoint()) as channel:
        yield csi_pb2_grpc.ControllerStub(channel)


def sizes_on(nodes, node):
    """In MiB, as LVM has them."""
    words = nodes.lvm(node, "lvs", "--noheadings", "--nosuffix", "--units=m", "-o", "lv_size").split()
    return sorted(int(float(each)) for each in words)


def at(node):
    return {"segments": {TOPOLOGY_KEY: node}}


def create(controller, name, node=None, size=4 * MIB, **fields):
    fields |= {"accessibility_requirements": {"requisite": [at(node)]}} if node else {}
    request = csi.CreateVolumeRequest(
        name=name, capacity_range={"required_bytes": size}, volume_capabilities=RAW, **fields
    )
    return controller.CreateVolume(request, timeout=60).volume


def delete(controller, id_):
    controller.DeleteVolume(csi.DeleteVolumeRequest(volume_id=id_), timeout=60)


def code_of(call):
    with pytest.raises(grpc.RpcError) as error:
        call()
    return error.value.code().name


def test_calls_reach_their_node_and_capacity_is_exact_for_any_segment(plane, nodes, controller):
    def figures(**segments):
        reply = controller.GetCapacity(csi.GetCapacityRequest(accessible_topology={"segments": segments}))
        return reply.total_capacity, reply.available_capacity

    assert figures(**{TOPOLOGY_KEY: "b"}) == (TOTAL, TOTAL)
    made = [create(controller, f"v{n}", node, secrets={"key": "hush"}) for n, node in enumerate("abb")]
    assert figures(**{TOPOLOGY_KEY: "b", "zone": "x"}) == (TOTAL, TOTAL - 8 * MIB)
    assert figures() == figures(zone="x") == (3 * TOTAL, 3 * TOTAL - 12 * MIB)
    assert figures(**{TOPOLOGY_KEY: "nowhere"}) == (0, 0)
    assert code_of(lambda: controller.GetCapacity(csi.GetCapacityRequest(parameters={"x": "y"}))) == (
        "INVALID_ARGUMENT"
    )
    assert create(controller, "v1") == made[1]
    assert code_of(lambda: create(controller, "v1", "c")) == "ALREADY_EXISTS"
    assert [sizes_on(nodes, name) for name in NAMES] == [[4], [4, 4], []]

    listed, request = [], csi.ListVolumesRequest(max_entries=2)
    while not listed or request.starting_token:
        page = controller.ListVolumes(request)
        listed, request.starting_token = (
            [*listed, *(e.volume.volume_id for e in page.entries)],
            page.next_token,
        )
    assert sorted(listed) == sorted(each.volume_id for each in made)
    for each in made:
        delete(controller, each.volume_id)
    assert "hush" not in nodes.log("controller") + nodes.log("driver")


def test_a_node_takes_no_call_from_anyone_but_the_controller(plane, nodes, controller):
    id_ = create(controller, "kept", "a").volume_id
    found = json.loads(plane.get("leases", "a", NAMESPACE)["metadata"]["annotations"][report.KEY])
    roots, options = "".join(found["certificates"]).encode(), [("grpc.enable_http_proxy", 0)]
    named = [*options, ("grpc.ssl_target_name_override", keys.host_name("a"))]
    own = keys.new_key("controller")
    for channel in (
        grpc.insecure_channel(found["address"], options),
        grpc.secure_channel(found["address"], grpc.ssl_channel_credentials(roots), named),
        grpc.secure_channel(
            found["address"],
            grpc.ssl_channel_credentials(roots, own.private, own.certificate.encode()),
            named,
        ),
    ):
        with channel:
            stub = csi_pb2_grpc.ControllerStub(channel)
            assert code_of(lambda stub=stub: delete(stub, id_)) == "UNAVAILABLE"
    assert sizes_on(nodes, "a") == [4]
    delete(controller, id_)


def test_a_node_s_token_writes_only_its_own_report_and_events(plane, nodes):
    def status(method, path, document=None, bearer=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {bearer or token}", "Content-Type": f"application/{kind}"}
        query = {} if method == "GET" else {"dryRun": "All"}
        content = json.dumps(document) if document else None
        return plane.http.request(method, path, content=content, headers=headers, params=query).status_code

    def lease(name, holder):
        return {"metadata": {"name": name, "labels": {report.KEY: ""}}, "spec": {"holderIdentity": holder}}

    assert not plane.forbidden()
    submit(plane, "victim", "4Mi", scheduler=STOCK, **only("b"))
    node_of(plane, "victim")
    volume = plane.list("persistentvolumes")[0]
    (token,) = (each.read_text() for each in nodes.driver("a").directory.glob("kube-api-access-*/token"))
    leases, note = report.leases_in(NAMESPACE), {"metadata": {"annotations": {"note": "x"}}}
    mine = {"spec": {"holderIdentity": "a"}}
    event = {"metadata": {"name": "e"}, "involvedObject": {"namespace": "default"}}
    assert status("PATCH", f"{leases}/a", note) == 200
    assert status("POST", "/api/v1/namespaces/default/events", event) == 201

    unbound = plane.kubectl("--namespace", NAMESPACE, "create", "token", "headroom-node").strip()
    assert status("PATCH", f"{leases}/a", note, unbound) == 403
    others = [each["metadata"]["name"] for each in plane.list("leases", NAMESPACE)]
    refused = [
        *(("PATCH", f"{leases}/{name}", change) for name in others if name != "a" for change in (note, mine)),
        ("PATCH", f"{leases}/a", {"spec": {"holderIdentity": "b"}}),
        ("PATCH", f"{leases}/a", {"metadata": {"labels": {report.CONTROLLER_KEY: ""}}}),
        ("POST", leases, lease("d", "a")),
        ("POST", leases, lease("d", "d")),
        ("DELETE", f"{leases}/b"),
        ("POST", report.leases_in("default"), lease("a", "a")),
        ("PATCH", f"/api/v1/persistentvolumes/{volume['metadata']['name']}", note),
        ("POST", "/api/v1/persistentvolumes", {"metadata": {"name": "new"}, "spec": volume["spec"]}),
        ("PATCH", f"/api/v1/namespaces/default/{CLAIMS}/victim-0", note),
        ("POST", f"/api/v1/namespaces/{NAMESPACE}/configmaps", {"metadata": {"name": "swap"}}),
        ("POST", f"/apis/storage.k8s.io/v1/namespaces/{NAMESPACE}/csistoragecapacities", note),
        ("GET", f"/api/v1/namespaces/{NAMESPACE}/secrets"),
        # So its memory cannot grow with the cluster either.
        ("GET", f"/api/v1/{CLAIMS}"),
        ("GET", "/api/v1/persistentvolumes"),
    ]
    assert [each for each in refused if status(*each) != 403] == []


@pytest.mark.parametrize("how", ["killed", "frozen"])
def test_a_node_that_is_down_deletes_nothing_and_holds_up_no_other(plane, nodes, controller, how):
    submit(plane, "old", "8Mi", scheduler=STOCK, **only("a"))
    node_of(plane, "old")
    id_ = plane.list("persistentvolumes")[0]["spec"]["csi"]["volumeHandle"]
    with (nodes.down if how == "killed" else nodes.paused)(nodes.driver("a")):
        plane.delete("pods", "old", gracePeriodSeconds=0)
        plane.delete(CLAIMS, "old-0")
        submit(plane, "new", "4Mi", "4Mi", scheduler=STOCK, **only("b"))
        assert node_of(plane, "new") == "b"
        eventually(lambda: published(plane, "headroom")["a"] == "0")
        eventually(lambda: overview(plane)["unreachable"].keys() == {"a"})
        assert "Node a cannot be reached" in run("headroom", "cluster", env=plane.environment)
        assert code_of(lambda: delete(controller, id_)) == "UNAVAILABLE"
        assert code_of(lambda: create(controller, "more", "a")) == "UNAVAILABLE"
        assert code_of(lambda: controller.ListVolumes(csi.ListVolumesRequest())) == "UNAVAILABLE"
        reply = controller.GetCapacity(csi.GetCapacityRequest(accessible_topology=at("a")))
        assert (reply.total_capacity, reply.available_capacity) == (TOTAL, 0)
        assert len(plane.list("persistentvolumes")) == 3
        assert sizes_on(nodes, "a") == [8]
    eventually(lambda: len(plane.list("persistentvolumes")) == 2)
    assert sizes_on(nodes, "a") == []


def test_the_stock_scheduler_is_led_past_the_nodes_that_it_prefers(plane, nodes):
    for node in "ab":
        submit(plane, f"on-{node}", "3Gi", scheduler=STOCK, **only(node))
        node_of(plane, f"on-{node}")
    crowd(plane, "c")
    # Either claim fits anywhere.
    submit(plane, "pair", "3Gi", "3Gi", scheduler=STOCK)
    assert node_of(plane, "pair") == "c"
    assert "for its pod's 2 claims, class default needs 6Gi, and has 5Gi" in plane.events("pair-0")
    assert [sizes_on(nodes, name) for name in NAMES] == [[3072], [3072], [3072, 3072]]
    eventually(lambda: published(plane, "headroom", "maximumVolumeSize") == published(plane, "headroom"))


def test_a_pod_that_fits_nowhere_gets_no_volume_until_there_is_room(plane, nodes):
    submit(plane, "filler", "3Gi", scheduler=STOCK, **only("a"))
    node_of(plane, "filler")
    submit(plane, "pair", "3Gi", "3Gi", scheduler=STOCK, **only("a"))
    eventually(lambda: all("needs 6Gi" in plane.events(f"pair-{n}") for n in range(2)))
    assert sizes_on(nodes, "a") == [3072]
    plane.delete("pods", "filler", gracePeriodSeconds=0)
    plane.delete(CLAIMS, "filler-0")
    assert node_of(plane, "pair") == "a"


def test_a_volume_that_an_earlier_try_has_made_is_not_left_behind(plane, nodes):
    """Its pod no longer fits, but to send the claim elsewhere would leak the volume."""
    uid = plane.create(CLAIMS, workloads.claim("made", "4Mi", volumeMode="Block"))["metadata"]["uid"]
    plane.create(CLAIMS, workloads.claim("huge", "1Ti"))
    plane.create("pods", workloads.pod("pod", ["made", "huge"], "nobody"))
    with grpc.insecure_channel(nodes.driver_endpoint("b")) as channel:
        id_ = create(csi_pb2_grpc.ControllerStub(channel), f"pvc-{uid}").volume_id
    plane.patch(CLAIMS, "made", {"metadata": {"annotations": {SELECTED_NODE: "b"}}})
    volume = eventually(lambda: plane.get("persistentvolumes", f"pvc-{uid}"))
    assert volume["spec"]["csi"]["volumeHandle"] == id_


def test_claims_that_are_bound_at_once_find_the_nodes_that_have_room(plane, nodes):
    plane.create("storageclasses", {"metadata": {"name": "at-once"}, "provisioner": DRIVER_NAME})
    for number in range(4):
        plane.create(CLAIMS, workloads.claim(f"c{number}", "5Gi", "at-once"))
    eventually(lambda: len(plane.list("persistentvolumes")) == 3)
    eventually(lambda: any("no node has room" in plane.events(f"c{number}") for number in range(4)))
    assert [sizes_on(nodes, name) for name in NAMES] == [[5120]] * 3


def test_an_unused_volume_grows_after_a_request_that_did_not_fit(plane, nodes):
    submit(plane, "idle", "8Mi", scheduler=STOCK, **only("c"))
    node_of(plane, "idle")
    plane.delete("pods", "idle", gracePeriodSeconds=0)
    grow(plane, "idle-0", "1Ti")
    eventually(lambda: f"Lower the request to at most {TOTAL} bytes" in plane.events("idle-0"))
    # The kubelet grows, and so fails to mount, only a volume whose PersistentVolume is larger than its claim.
    assert plane.list("persistentvolumes")[0]["spec"]["capacity"]["storage"] == "8Mi"
    grow(plane, "idle-0", "99Mi")
    eventually(lambda: plane.get(CLAIMS, "idle-0")["status"]["capacity"]["storage"] == "100Mi")
    assert sizes_on(nodes, "c") == [100]


@pytest.mark.parametrize("scheduler", [STOCK, "headroom"])
def test_a_burst_of_100_pods_with_the_controller_killed_midway(plane, nodes, scheduler):
    def kill():
        for each in nodes.running("controller", nodes.leader()):
            each.signal(signal.SIGKILL)

    sizes = burst.sizes_of(100, len(NAMES) * TOTAL)
    outcome = burst.run(plane, nodes, sizes, scheduler, kill, patience_seconds=120)
    print(outcome)
    assert (outcome.bound, outcome.stuck) == (100, 0)
    assert scheduler == STOCK or outcome.failed == 0
    assert sum(len(sizes_on(nodes, name)) for name in NAMES) == sum(map(len, sizes))


def test_the_standby_takes_over(plane, nodes):
    first = nodes.leader()
    with nodes.down(*nodes.running("controller", first), *nodes.running("provisioner", first)):
        submit(plane, "pair", "4Mi", "4Mi", scheduler=STOCK)
        node_of(plane, "pair")
        assert nodes.leader() != first
