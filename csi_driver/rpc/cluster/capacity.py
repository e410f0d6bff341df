"""GetCapacity for any topology segment. Each node gives its own figures."""

import asyncio
import time
from dataclasses import dataclass, field

import grpc
from google.protobuf.wrappers_pb2 import Int64Value

from csi_driver import TOPOLOGY_KEY
from csi_driver.errors import HeadroomError
from csi_driver.kubernetes.controller.detours import Detours
from csi_driver.kubernetes.ledger.ledger import Ledger
from csi_driver.rpc.calls import Relayed
from csi_driver.rpc.cluster.links import Links
from csi_proto import csi_pb2 as csi

# A node takes five seconds to give up on a disk that hangs.
ANSWER_SECONDS = 8.0
# For a node that cannot write its Lease.
KEEP_SECONDS = 60.0


@dataclass
class _Answers:
    """A node's answers, by request. The provisioner asks for every node and StorageClass every few seconds,
    so they are kept until the node reports again, or a call may have changed it."""

    version: tuple[float, int]
    since: float = field(default_factory=time.monotonic)
    replies: dict[bytes, bytes] = field(default_factory=dict)


class Capacities:
    def __init__(self, ledger: Ledger, links: Links, detours: Detours) -> None:
        self._ledger, self._links, self._detours = ledger, links, detours
        self._answers: dict[str, _Answers] = {}

    async def get(self, request: csi.GetCapacityRequest) -> csi.GetCapacityResponse:
        """A segment that names no node has them all."""
        if node := request.accessible_topology.segments.get(TOPOLOGY_KEY):
            return await self._of_node(node, request)
        parts = await asyncio.gather(*(self._of_node(each, request) for each in self._ledger.nodes))
        reply = csi.GetCapacityResponse(
            available_capacity=sum(each.available_capacity for each in parts),
            total_capacity=sum(each.total_capacity for each in parts),
        )
        reply.maximum_volume_size.value = max((each.maximum_volume_size.value for each in parts), default=0)
        smallest = filter(None, (each.minimum_volume_size.value for each in parts))
        reply.minimum_volume_size.value = min(smallest, default=0)
        return reply

    async def _of_node(self, node: str, request: csi.GetCapacityRequest) -> csi.GetCapacityResponse:
        """Trouble is given as nothing available: on an error, the provisioner leaves its last figure."""
        reply = csi.GetCapacityResponse(maximum_volume_size=Int64Value(), minimum_volume_size=Int64Value())
        if (capacity := self._ledger.nodes.get(node)) is None:
            self._answers.pop(node, None)
            return reply
        name = capacity.class_name(request.parameters.get("class", ""))
        try:
            reply.ParseFromString(await self._answer(node, capacity.lease.renewed, request))
        except HeadroomError as error:
            if isinstance(error, Relayed) and error.code is grpc.StatusCode.INVALID_ARGUMENT:
                raise
            reply.total_capacity = capacity.accounts[name].report.total if name in capacity.accounts else 0
            reply.available_capacity = reply.total_capacity if "capacity" in request.parameters else 0
        if (most := self._detours.largest_claim(node, name)) is not None:
            reply.maximum_volume_size.value = min(most, reply.maximum_volume_size.value)
        return reply

    async def _answer(self, node: str, reported: float, request: csi.GetCapacityRequest) -> bytes:
        link = self._links.to(node)
        link.require_reachable()
        answers, version = self._answers.get(node), (reported, link.changes)
        if answers is None or answers.version != version or time.monotonic() - answers.since > KEEP_SECONDS:
            answers = self._answers[node] = _Answers(version)
        key = request.SerializeToString(deterministic=True)
        if key not in answers.replies:
            answers.replies[key] = (
                await link.ask("GetCapacity", request, ANSWER_SECONDS)
            ).SerializeToString()
        return answers.replies[key]
