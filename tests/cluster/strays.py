"""PersistentVolumes and reports with no node behind them, and ways to work on their swaps."""

import asyncio
import contextlib
import json
import subprocess
from datetime import UTC, datetime, timedelta

from csi_driver.kubernetes import api as client
from csi_driver.kubernetes.controller.swap import MARK, Swap, Swaps
from csi_driver.kubernetes.ledger import objects
from tests import api_objects as api
from tests.cluster import workloads
from tests.cluster.plane import NAMESPACE, eventually
from tests.pools import GIB, MIB

CLAIMS, VOLUMES = "persistentvolumeclaims", "persistentvolumes"


def bound_volume(plane, name, node, policy="Delete"):
    """A claim and its PersistentVolume, as a provisioner leaves them."""
    claim = workloads.marked(workloads.claim(name, "4Mi"), annotations={objects.SELECTED_NODE: node})
    uid = plane.create(CLAIMS, claim)["metadata"]["uid"]
    spec = api.volume(name, "4Mi", node)["spec"]
    spec["claimRef"]["uid"] = uid
    spec |= {"accessModes": ["ReadWriteOnce"], "persistentVolumeReclaimPolicy": policy}
    metadata = {
        "name": name,
        "labels": {"team": "shop"},
        "annotations": {"pv.kubernetes.io/provisioned-by": spec["csi"]["driver"]},
        "finalizers": [objects.PROVISIONER_FINALIZER] * (policy == "Delete"),
    }
    plane.create(VOLUMES, {"metadata": metadata, "spec": spec})
    eventually(lambda: phase_of(plane, CLAIMS, name) == "Bound", pause=0.02)
    return plane.get(VOLUMES, name)


def phase_of(plane, kind, name):
    return plane.get(kind, name)["status"]["phase"]


def remove_finalizer(plane, volume, finalizer):
    changes = {"metadata": {"$deleteFromPrimitiveList/finalizers": [finalizer]}}
    headers = {"Content-Type": "application/strategic-merge-patch+json"}
    plane.request("PATCH", VOLUMES, volume, content=json.dumps(changes), headers=headers)


def report(plane, node, *names, ahead_seconds=0, **settings):
    """The node has the volumes of these claims."""
    main = api.class_report(GIB, dict.fromkeys(names, 4 * MIB), **settings)
    lease = api.lease(node, datetime.now(UTC) + timedelta(seconds=ahead_seconds), main=main)
    del lease["metadata"]["resourceVersion"]
    if not plane.patch("leases", lease["metadata"]["name"], lease, NAMESPACE):
        plane.request("POST", "leases", "", NAMESPACE, json=lease)


def unfinished(plane):
    return plane.list("configmaps", NAMESPACE, labelSelector=MARK)


def is_on(plane, name, node):
    volume = plane.get(VOLUMES, name)
    return (
        volume and objects.volume(volume).node == node and MARK not in str(volume["metadata"]["finalizers"])
    )


def assert_same_but_for_its_node(plane, before):
    after = plane.get(VOLUMES, before["metadata"]["name"])
    assert after["spec"] == before["spec"] | {"nodeAffinity": after["spec"]["nodeAffinity"]}
    for key in ("labels", "annotations", "finalizers"):
        assert after["metadata"][key] == before["metadata"][key]
    assert "deletionTimestamp" not in after["metadata"]


@contextlib.contextmanager
def controller(plane, log_file):
    with log_file.open("a") as log:
        command = ["headroom", "controller", f"--namespace={NAMESPACE}", "--steer=late"]
        process = subprocess.Popen(command, env=plane.environment, stderr=log)
    try:
        yield
        assert process.poll() is None
    finally:
        process.kill()
        process.wait()


def swap(plane, volume, node, steps=None):
    """Take so many steps of the swap, or all that are left. False if there were fewer."""

    async def work():
        connection = client.of_kubeconfig(plane.kubeconfig, None)
        swaps = Swaps(connection, NAMESPACE)
        try:
            name = await swaps.request(Swap(volume["metadata"]["name"], volume["metadata"]["uid"], node))
            if steps is None:
                return await swaps.finish(name)
            return all([await swaps.step(name) for _ in range(steps)])
        finally:
            await connection.close()

    return asyncio.run(work())
