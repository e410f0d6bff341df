"""100 claims from creation to bound: Headroom, its last release, and TopoLVM, by turns on one control plane.

Each claim names its node, so that no scheduler's time is in the figure.
"""

import contextlib
import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from csi_driver.kubernetes.ledger.objects import SELECTED_NODE
from tests.bench import topolvm
from tests.cluster import workloads
from tests.cluster.nodes import Nodes
from tests.cluster.plane import CHART, NAMESPACE, Plane, eventually, run
from tests.cluster.steps import published
from tests.lab.setting import ROOT
from tests.pools import GIB

RELEASED = "01c1838"
NAMES = [f"node-{number}" for number in range(5)]
CLAIMS, ROUNDS = 100, 3
VALUES = {"volumeGroup": "data", "classes": {"default": {"wipe": "none"}}}
_PATH = "/api/v1/namespaces/default/persistentvolumeclaims"


def seconds_until_bound(plane, storage_class, count):
    def create(number):
        claim = workloads.claim(f"claim-{number}", "1Gi", storage_class)
        node = {SELECTED_NODE: NAMES[number % len(NAMES)]}
        plane.create("persistentvolumeclaims", workloads.marked(claim, annotations=node))

    bound, started = set(), time.monotonic()
    query = {"watch": "true", "resourceVersion": "0"}
    with plane.http.stream("GET", _PATH, params=query) as changes, ThreadPoolExecutor(4) as pool:
        created = pool.map(create, range(count))
        for line in changes.iter_lines():
            claim = json.loads(line)["object"]
            if claim["status"]["phase"] == "Bound":
                bound.add(claim["metadata"]["name"])
            if len(bound) == count:
                break
        seconds = time.monotonic() - started
        list(created)
    return seconds


def empty(plane):
    plane.delete("persistentvolumeclaims")
    eventually(lambda: not plane.list("persistentvolumes") and not plane.list("persistentvolumeclaims"), 600)


@contextlib.contextmanager
def headroom(plane, nodes, chart, source):
    nodes.source = source
    plane.install(VALUES, chart)
    eventually(lambda: list(published(plane, "headroom").values()) == ["100Gi"] * len(NAMES))
    yield
    plane.helm("uninstall", "headroom")
    eventually(lambda: not plane.list("pods", NAMESPACE) and not published(plane, "headroom"))
    plane.delete("leases", "", NAMESPACE)


def main():
    with tempfile.TemporaryDirectory(prefix="headroom-claims-") as directory, Plane(Path(directory)) as plane:
        nodes, released = Nodes(plane.start()), Path(directory, "released")
        released.mkdir()
        run(
            "sh",
            "-ec",
            f"git archive {RELEASED} charts csi_driver csi_proto | tar -x -C {released}",
            cwd=ROOT,
        )
        for name in NAMES:
            nodes.add(name, {"data": [100 * GIB]})
        topolvm.prepare(plane, NAMES)
        ours = ("--kube-api-qps=200", "--kube-api-burst=400")
        contenders = {
            "Headroom": ("headroom", lambda: headroom(plane, nodes, CHART, ROOT)),
            RELEASED: ("headroom", lambda: headroom(plane, nodes, released / "charts/headroom", released)),
            "TopoLVM": ("topolvm", lambda: topolvm.running(plane, NAMES)),
            "TopoLVM, with our limits on requests": ("topolvm", lambda: topolvm.running(plane, NAMES, *ours)),
        }
        times = {name: [] for name in contenders}
        for _ in range(ROUNDS):
            for name, (storage_class, start) in contenders.items():
                with start():
                    # The first claim on each node is left out, with whatever a start costs.
                    seconds_until_bound(plane, storage_class, len(NAMES))
                    empty(plane)
                    times[name].append(seconds_until_bound(plane, storage_class, CLAIMS))
                    assert (
                        sum(len(nodes.lvm(each, "lvs", "--noheadings").splitlines()) for each in NAMES)
                        == CLAIMS
                    )
                    empty(plane)
        assert "Headroom 0.2.0 serves" in nodes.log("driver")
    print("| driver | median | each round | as a multiple of Headroom's |")
    for name, each in times.items():
        median, rounds = statistics.median(each), ", ".join(f"{one:.1f}" for one in each)
        print(f"| {name} | {median:.1f} s | {rounds} | {median / statistics.median(times['Headroom']):.2f} |")


if __name__ == "__main__":
    main()
