"""CreateVolume in the controller, while its watches lag and its nodes are slow to answer."""

import asyncio
from dataclasses import dataclass, field

import pytest

from csi_driver import TOPOLOGY_KEY
from csi_driver.errors import Exhausted, Unavailable
from csi_driver.kubernetes.controller.placement import Placement
from csi_driver.kubernetes.ledger import cached
from csi_driver.rpc.cluster.create import Creates
from csi_proto import csi_pb2 as csi
from tests import api_objects as api
from tests.api_objects import class_report, lease
from tests.pools import GIB
from tests.unit.scheduler.cluster import Cluster


class EmptyApi:
    """What is written to it reaches no watch."""

    async def pages(self, path, **query):
        yield {"items": []}

    async def find(self, path):
        return None

    async def patch(self, path, changes):
        return changes


@dataclass
class Link:
    """Each create makes its volume, and the answer is lost."""

    made: list = field(default_factory=list)
    # Called while the controller waits to hear whether the node has a name.
    meanwhile: object = None

    def require_reachable(self):
        pass

    async def has_name(self, kind, name):
        if meanwhile := self.meanwhile:
            self.meanwhile = None
            await meanwhile()
        return name in self.made

    async def change(self, method, request):
        self.made.append(request.name)
        raise Unavailable("the connection broke")


class Controller(Cluster):
    """Nodes `a` and `b` have 8Gi each."""

    def __init__(self, *items):
        super().__init__(*(lease(node, main=class_report(8 * GIB)) for node in "ab"), *items)
        self.links, ledger = {node: Link() for node in "ab"}, self.extender.ledger
        self.placement = Placement(EmptyApi(), ledger)
        self.creates = Creates(ledger, self, self.placement)

    def to(self, node):
        return self.links[node]

    def trouble_of(self, node):
        return None

    def wait(self, *claims):
        keys = tuple(("default", name) for name in claims)
        self.placement.pods.update(cached.Pod, {keys[0]: cached.Pod("", keys)})

    async def create(self, claim, node=None, error=Unavailable):
        request = csi.CreateVolumeRequest(
            name=f"pvc-{api.uid_of(claim)}",
            volume_capabilities=[{"block": {}, "access_mode": {"mode": "SINGLE_NODE_WRITER"}}],
            parameters={"csi.storage.k8s.io/pvc/namespace": "default", "csi.storage.k8s.io/pvc/name": claim},
            accessibility_requirements={"requisite": [{"segments": {TOPOLOGY_KEY: node}}] if node else []},
        )
        with pytest.raises(error):
            await self.creates.create(request)

    def counts(self):
        return [len(link.made) for link in self.links.values()]


@pytest.mark.parametrize("then", ["a retry", "a retry of a deleted claim", "its pod's other claim"])
def test_what_follows_a_claim_that_is_bound_at_once_goes_to_the_same_node(then):
    it = Controller(api.claim("first", GIB), api.claim("second", GIB))
    it.wait("first", "second")
    asyncio.run(it.create("first"))
    # Now b is the roomier.
    it.put(api.claim("other", 2 * GIB, node="a"))
    if "deleted" in then:
        it.remove(api.claim("first", GIB))
    asyncio.run(it.create("first" if "retry" in then else "second"))
    assert it.counts() == [2, 0]


def test_a_claim_is_not_sent_back_once_its_pod_has_been_admitted():
    async def room_appears():
        it.put(lease("a", main=class_report(8 * GIB)))
        await it.create("second", "a")

    claims = (api.claim(name, 3 * GIB, node="a") for name in ("first", "second", "thief"))
    it = Controller(lease("a", main=class_report(5 * GIB)), *claims)
    it.wait("first", "second")
    it.links["a"].meanwhile = room_appears
    asyncio.run(it.create("first", "a"))
    asyncio.run(it.create("thief", "a", Exhausted))
    assert it.counts() == [2, 0]
