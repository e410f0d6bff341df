"""CreateVolume: finding its node, and checking there that its pod's other claims fit too."""

from collections.abc import Iterable

import grpc

from csi_driver import TOPOLOGY_KEY
from csi_driver.errors import Conflict, Exhausted, Unavailable, WrongState
from csi_driver.kubernetes.controller import routes
from csi_driver.kubernetes.controller.placement import Placement
from csi_driver.kubernetes.ledger.cached import Key
from csi_driver.kubernetes.ledger.ledger import Ledger
from csi_driver.metadata import Kind
from csi_driver.node.locks import Holders
from csi_driver.rpc import replies, requests
from csi_driver.rpc.calls import Relayed
from csi_driver.rpc.cluster.links import Links
from csi_driver.rpc.cluster.names import Names
from csi_driver.rpc.requests import KUBERNETES_PREFIX
from csi_proto import csi_pb2 as csi


class Creates:
    def __init__(self, ledger: Ledger, links: Links, placement: Placement) -> None:
        self._ledger, self._links, self._placement = ledger, links, placement
        self._running, self._names = Holders(), Names(ledger, links, Kind.VOLUME)

    async def create(self, request: csi.CreateVolumeRequest) -> csi.CreateVolumeResponse:
        name = requests.name(request.name)
        requests.accesses(request.volume_capabilities)
        namespace, claim_name = (
            request.parameters.get(f"{KUBERNETES_PREFIX}pvc/{part}", "") for part in ("namespace", "name")
        )
        with self._running.hold(f"the volume named {name!r}"):
            allowed = _allowed_nodes(request.accessibility_requirements)
            if await self._placement.is_claim((namespace, claim_name), name):
                return await self._for_claim(request, (namespace, claim_name), allowed)
            return await self._send(await self._node_of_name(request, allowed), request)

    async def _for_claim(
        self, request: csi.CreateVolumeRequest, claim: Key, allowed: list[str]
    ) -> csi.CreateVolumeResponse:
        if len(allowed) == 1:
            node = allowed[0]
        else:
            node = await self._placement.select(claim, self._reachable(allowed))
        self._links.to(node).require_reachable()
        reason = await self._placement.admit(claim, node)
        # The claim would go to another node, so a volume that an earlier try has made here would leak.
        is_refused = reason and not await self._links.to(node).has_name(Kind.VOLUME, request.name)
        # Its pod may have been admitted meanwhile.
        if is_refused and (reason := await self._placement.admit(claim, node)):
            self._placement.send_back(claim, node, by_node=False)
            raise Exhausted(f"node {node}: {reason}")
        try:
            return await self._send(node, request)
        except Relayed as error:
            if error.code is grpc.StatusCode.RESOURCE_EXHAUSTED:
                self._placement.send_back(claim, node, by_node=True)
            raise

    async def _node_of_name(self, request: csi.CreateVolumeRequest, allowed: list[str]) -> str:
        if node := await self._names.holder(request.name, but=allowed[0] if len(allowed) == 1 else None):
            if allowed and node not in allowed:
                raise Conflict(f"a volume named {request.name!r} exists on node {node}")
            return node
        if len(allowed) == 1:
            return allowed[0]
        nodes, source = self._reachable(allowed), request.volume_content_source
        holder = routes.holder_of(self._ledger, source.snapshot.snapshot_id or source.volume.volume_id)
        if holder and (holder in allowed or not allowed):
            return holder
        preferred = _nodes_in(request.accessibility_requirements.preferred)
        class_name, size_bytes = request.parameters.get("class", ""), request.capacity_range.required_bytes
        return routes.best_for(self._ledger, nodes, preferred, class_name, size_bytes)

    def _reachable(self, allowed: list[str]) -> list[str]:
        if nodes := [node for node in allowed or self._ledger.nodes if not self._links.trouble_of(node)]:
            return nodes
        raise Unavailable("no node that the volume may be on can be reached")

    async def _send(self, node: str, request: csi.CreateVolumeRequest) -> csi.CreateVolumeResponse:
        self._names.note(request.name, node)
        reply: csi.CreateVolumeResponse = await self._links.to(node).change("CreateVolume", request)
        volume = reply.volume
        if list(volume.accessible_topology) != [replies.topology(node)]:
            raise WrongState(f"node {node} has answered with a volume of another node")
        routes.refuse_foreign(self._ledger, volume.volume_id, node)
        return reply


def _allowed_nodes(requirement: csi.TopologyRequirement) -> list[str]:
    """Empty if any will do. Segments with other drivers' keys say nothing about this one."""
    named = all(TOPOLOGY_KEY in each.segments for each in requirement.requisite)
    return _nodes_in(requirement.requisite) if named else []


def _nodes_in(topologies: Iterable[csi.Topology]) -> list[str]:
    found = (each.segments[TOPOLOGY_KEY] for each in topologies if TOPOLOGY_KEY in each.segments)
    return list(dict.fromkeys(found))
