"""A burst of pods that nearly fills the nodes, under either scheduler."""

import random
import re
import time
from collections import Counter
from dataclasses import dataclass

from csi_driver.kubernetes.ledger.objects import SELECTED_NODE
from tests.cluster import workloads
from tests.cluster.plane import NAMESPACE, eventually
from tests.pools import MIB

FILL = 0.9


@dataclass
class Outcome:
    pods: int
    bound: int
    # Pods that have some of their volumes, and no node.
    stuck: int
    # CreateVolume calls that were answered with an error.
    failed: int
    # Those of them that were for a node that was down.
    unavailable: int
    # Until the last pod that was bound at all.
    seconds: float


def sizes_of(pods, total_bytes, seed=1):
    """Each pod's claims, in bytes. A fifth have two. The largest is eight times the smallest, and none is
    a whole number of extents."""
    chance = random.Random(seed)
    weights = [[chance.choice((1, 2, 4, 8)) for _ in range(1 + (pod % 5 == 2))] for pod in range(pods)]
    unit = FILL * total_bytes / sum(map(sum, weights))
    return [[int(weight * unit) // MIB * MIB - 1000 for weight in each] for each in weights]


def creates(nodes):
    """The status codes of the answers that the provisioner has had to CreateVolume so far. It sometimes
    asks again for a volume that it has been given, which counts once."""
    answers = re.findall(r"CreateVolume(.*?): ([A-Z_]+) in [\d.]+ s", nodes.log("controller"))
    made = {answer for answer in answers if answer[1] == "OK"}
    return Counter(code for _, code in [*made, *(each for each in answers if each not in made)])


def wait_until_empty(plane):
    """Delete every pod and claim, and wait until the nodes report no volume."""
    plane.delete("pods", gracePeriodSeconds=0)
    plane.delete("volumesnapshots")
    plane.delete("persistentvolumeclaims")
    eventually(lambda: not plane.list("persistentvolumeclaims") and not plane.list("persistentvolumes"), 300)
    eventually(lambda: not any('"count"' in str(lease) for lease in plane.list("leases", NAMESPACE)))


def run(plane, nodes, sizes, scheduler, midway=None, patience_seconds=60, restores=None, classes=None):
    """`midway` is called once half of the pods exist and a third have their node. It ends when every pod
    is bound, or none has been for so long. `restores` names a snapshot for some of the claims, and `classes`
    has each pod's StorageClass."""
    before = creates(nodes)
    claims = {f"pod-{n}": [f"pod-{n}-{k}" for k in range(len(each))] for n, each in enumerate(sizes)}
    for names, each, of in zip(claims.values(), sizes, classes or ["headroom"] * len(sizes), strict=True):
        for name, size in zip(names, each, strict=True):
            snapshot = (restores or {}).get(name)
            claim = workloads.restore(name, size, snapshot) if snapshot else workloads.claim(name, size, of)
            plane.create("persistentvolumeclaims", claim)
    started = latest = time.monotonic()
    for number, (pod, names) in enumerate(claims.items()):
        plane.create("pods", workloads.pod(pod, names, scheduler))
        if midway and number == len(claims) // 2:
            third = f"pod-{len(claims) // 3}-0"
            eventually(lambda claim=third: has_node(plane, claim), pause=0.02)
            midway()
    waiting = set(claims)
    while waiting and time.monotonic() - latest < patience_seconds:
        time.sleep(0.5)
        now = {pod["metadata"]["name"] for pod in plane.list("pods", fieldSelector="spec.nodeName=")}
        if now != waiting:
            waiting, latest = now, time.monotonic()
    made = {
        each["metadata"]["name"]
        for each in plane.list("persistentvolumeclaims")
        if "volumeName" in each["spec"]
    }
    stuck = sum(0 < len(made.intersection(claims[pod])) < len(claims[pod]) for pod in waiting)
    codes = creates(nodes) - before
    assert codes["OK"], "the controller's log was not understood"
    failed = codes.total() - codes["OK"]
    return Outcome(
        len(claims), len(claims) - len(waiting), stuck, failed, codes["UNAVAILABLE"], latest - started
    )


def has_node(plane, claim):
    return plane.get("persistentvolumeclaims", claim)["metadata"].get("annotations", {}).get(SELECTED_NODE)
