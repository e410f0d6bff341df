"""The same burst under the stock scheduler and under ours, with real drivers and sidecars."""

import tempfile
from pathlib import Path

from tests.cluster import burst
from tests.cluster.nodes import Nodes
from tests.cluster.plane import NAMESPACE, Plane, eventually
from tests.cluster.steps import published
from tests.pools import GIB

NODES = 5
NODE_BYTES = 100 * GIB
PODS = 100
VALUES = {
    "volumeGroup": "data",
    "classes": {"default": {"wipe": "none"}},
    "scheduler": {"enabled": True, "strategy": "pack"},
}


def measure(scheduler, restarts):
    """In a cluster of its own, so that no run inherits another's figures or back-offs."""
    with tempfile.TemporaryDirectory(prefix="headroom-burst-") as directory, Plane(Path(directory)) as plane:
        nodes = Nodes(plane.start())
        for number in range(NODES):
            nodes.add(f"node-{number}", {"data": [NODE_BYTES]})
        plane.install(VALUES)
        eventually(lambda: list(published(plane, "headroom").values()) == ["100Gi"] * NODES)
        eventually(
            lambda: (
                nodes.log("extender").count(" read ") >= 4
                and plane.get("leases", "headroom-scheduler", NAMESPACE)
            )
        )

        def restart():
            nodes.kill("extender")
            nodes.running("controller", nodes.leader())[0].kill()

        sizes = burst.sizes_of(PODS, NODES * NODE_BYTES)
        return burst.run(plane, nodes, sizes, scheduler, restart if restarts else None)


if __name__ == "__main__":
    print("| scheduler | failed CreateVolume calls | pods stuck | pods bound | until the last was bound |")
    for title, scheduler, restarts in (
        ("stock", "default-scheduler", False),
        ("stock, with restarts", "default-scheduler", True),
        ("Headroom", "headroom", False),
        ("Headroom, with restarts", "headroom", True),
    ):
        got = measure(scheduler, restarts)
        print(f"| {title} | {got.failed} | {got.stuck} | {got.bound} | {got.seconds:.0f} s |", flush=True)
        assert not got.stuck
        assert scheduler != "headroom" or (got.failed, got.bound) == (0, PODS)
