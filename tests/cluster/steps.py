"""What the tests on several nodes do and wait for."""

import json

from csi_driver import TOPOLOGY_KEY
from tests.cluster import workloads
from tests.cluster.plane import NAMESPACE, eventually, run

STOCK = "default-scheduler"


def published(plane, storage_class, field="capacity"):
    return {
        each["nodeTopology"]["matchLabels"][TOPOLOGY_KEY]: each[field]
        for each in plane.list("csistoragecapacities", NAMESPACE)
        if each["storageClassName"] == storage_class
    }


def submit(plane, name, *sizes, storage_class="headroom", **spec):
    claims = [f"{name}-{number}" for number in range(len(sizes))]
    for claim, size in zip(claims, sizes, strict=True):
        plane.create("persistentvolumeclaims", workloads.claim(claim, size, storage_class))
    plane.create("pods", workloads.pod(name, claims, **spec))


def node_of(plane, pod):
    return eventually(lambda: plane.get("pods", pod)["spec"].get("nodeName"))


def refused(plane, pod, words):
    eventually(lambda: words in plane.events(pod))
    assert "nodeName" not in plane.get("pods", pod)["spec"]


def only(node):
    return {"nodeSelector": {"kubernetes.io/hostname": node}}


def crowd(plane, node):
    """So that the stock scheduler prefers every other node."""
    pod = workloads.pod("crowd", [], STOCK, nodeName=node)
    pod["spec"]["containers"][0]["resources"] = {"requests": {"cpu": "60", "memory": "200Gi"}}
    plane.create("pods", pod)


def grow(plane, claim, size):
    plane.patch("persistentvolumeclaims", claim, {"spec": {"resources": {"requests": {"storage": size}}}})


def take_snapshot(plane, name, claim):
    plane.create("volumesnapshots", workloads.snapshot(name, claim))
    return ready_content(plane, name)


def ready_content(plane, name, namespace="default"):
    def status():
        return plane.get("volumesnapshots", name, namespace).get("status", {})

    eventually(lambda: status().get("readyToUse"), 300)
    return plane.get("volumesnapshotcontents", status()["boundVolumeSnapshotContentName"])


def overview(plane):
    return json.loads(run("headroom", "cluster", "--json", env=plane.environment))


def figures(plane, node, class_name="default"):
    (row,) = (
        each for each in overview(plane)["classes"] if (each["node"], each["class"]) == (node, class_name)
    )
    return row
