"""Identity and Controller, for the whole cluster."""

from typing import Any

from google.protobuf.wrappers_pb2 import BoolValue

from csi_driver import DRIVER_NAME, VERSION
from csi_driver.errors import Busy, Conflict, InvalidRequest, NotFound
from csi_driver.kubernetes.controller import routes
from csi_driver.kubernetes.controller.placement import Placement
from csi_driver.kubernetes.ledger.ledger import Ledger
from csi_driver.metadata import Kind, ids
from csi_driver.rpc import controller, identity, requests
from csi_driver.rpc.cluster.capacity import Capacities
from csi_driver.rpc.cluster.create import Creates
from csi_driver.rpc.cluster.links import Link, Links
from csi_driver.rpc.cluster.names import Names
from csi_proto import csi_pb2 as csi

_RPC = csi.ControllerServiceCapability.RPC
# Of one node's list. A page of these stays below gRPC's limit on a message.
_PAGE_ENTRIES = 500


class IdentityService:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    async def GetPluginInfo(self, request: csi.GetPluginInfoRequest) -> csi.GetPluginInfoResponse:
        classes = sorted({name for each in self._ledger.nodes.values() for name in each.accounts})
        manifest = {"features": "total-capacity", "classes": " ".join(classes)}
        return csi.GetPluginInfoResponse(name=DRIVER_NAME, vendor_version=VERSION, manifest=manifest)

    async def GetPluginCapabilities(
        self, request: csi.GetPluginCapabilitiesRequest
    ) -> csi.GetPluginCapabilitiesResponse:
        return identity.IdentityService().GetPluginCapabilities(request)

    async def Probe(self, request: csi.ProbeRequest) -> csi.ProbeResponse:
        """The sidecars wait for this before they stand for election."""
        return csi.ProbeResponse(ready=BoolValue(value=not self._ledger.behind))


class ControllerService:
    def __init__(self, ledger: Ledger, links: Links, placement: Placement, advertise_health: bool) -> None:
        self._ledger, self._links, self._placement = ledger, links, placement
        self._creates = Creates(ledger, links, placement)
        self._snapshot_names = Names(ledger, links, Kind.SNAPSHOT)
        self._capacities = Capacities(ledger, links, placement.detours)
        health = controller.HEALTH_CAPABILITIES if advertise_health else ()
        self._capabilities = (*controller.CAPABILITIES, _RPC.EXPAND_VOLUME, *health)

    async def ControllerGetCapabilities(
        self, request: csi.ControllerGetCapabilitiesRequest
    ) -> csi.ControllerGetCapabilitiesResponse:
        capabilities = [csi.ControllerServiceCapability(rpc=_RPC(type=each)) for each in self._capabilities]
        return csi.ControllerGetCapabilitiesResponse(capabilities=capabilities)

    async def GetCapacity(self, request: csi.GetCapacityRequest) -> csi.GetCapacityResponse:
        await self._placement.caught_up()
        return await self._capacities.get(request)

    async def CreateVolume(self, request: csi.CreateVolumeRequest) -> csi.CreateVolumeResponse:
        await self._placement.caught_up()
        return await self._creates.create(request)

    async def DeleteVolume(self, request: csi.DeleteVolumeRequest) -> Any:
        if ids.kind_of(requests.required(request.volume_id, "volume_id")) is not Kind.VOLUME:
            return csi.DeleteVolumeResponse()
        return await (await self._link(request.volume_id)).change("DeleteVolume", request)

    async def ControllerExpandVolume(self, request: csi.ControllerExpandVolumeRequest) -> Any:
        requests.required(request.volume_id, "volume_id")
        if not request.HasField("capacity_range"):
            raise InvalidRequest("capacity_range is required")
        node = await self._holder(request.volume_id)
        await self._placement.spare_held_room(node, request.volume_id, request.capacity_range.required_bytes)
        return await self._links.to(node).change("ControllerExpandVolume", request)

    async def ValidateVolumeCapabilities(self, request: csi.ValidateVolumeCapabilitiesRequest) -> Any:
        requests.required(request.volume_id, "volume_id")
        if not request.volume_capabilities:
            raise InvalidRequest("volume_capabilities is required")
        request.ClearField("secrets")
        return await (await self._link(request.volume_id)).ask("ValidateVolumeCapabilities", request)

    async def ControllerGetVolume(self, request: csi.ControllerGetVolumeRequest) -> Any:
        link = await self._link(requests.required(request.volume_id, "volume_id"))
        return await link.ask("ControllerGetVolume", request)

    async def ControllerGetVolumeHealth(self, request: csi.ControllerGetVolumeHealthRequest) -> Any:
        link = await self._link(requests.required(request.volume_id, "volume_id"))
        return await link.ask("ControllerGetVolumeHealth", request)

    async def CreateSnapshot(self, request: csi.CreateSnapshotRequest) -> csi.CreateSnapshotResponse:
        name = requests.name(request.name)
        node = await self._holder(requests.required(request.source_volume_id, "source_volume_id"))
        if other := await self._snapshot_names.holder(name, but=node):
            raise Conflict(f"a snapshot named {name!r} exists, of a volume on node {other}")
        # The snapshotter repeats this call to learn that the copy is whole.
        if node not in routes.listing_name(self._ledger, name):
            await self._placement.spare_held_room(node, request.source_volume_id, None)
        self._snapshot_names.note(name, node)
        reply: csi.CreateSnapshotResponse = await self._links.to(node).change("CreateSnapshot", request)
        routes.refuse_foreign(self._ledger, reply.snapshot.snapshot_id, node)
        return reply

    async def DeleteSnapshot(self, request: csi.DeleteSnapshotRequest) -> Any:
        if ids.kind_of(requests.required(request.snapshot_id, "snapshot_id")) is not Kind.SNAPSHOT:
            return csi.DeleteSnapshotResponse()
        return await (await self._link(request.snapshot_id)).change("DeleteSnapshot", request)

    async def ListVolumes(self, request: csi.ListVolumesRequest) -> Any:
        return await self._list("ListVolumes", request, csi.ListVolumesResponse())

    async def ControllerListVolumeHealth(self, request: csi.ControllerListVolumeHealthRequest) -> Any:
        return await self._list(
            "ControllerListVolumeHealth", request, csi.ControllerListVolumeHealthResponse()
        )

    async def ListSnapshots(self, request: csi.ListSnapshotsRequest) -> Any:
        request.ClearField("secrets")
        if not request.snapshot_id:
            return await self._list("ListSnapshots", request, csi.ListSnapshotsResponse())
        if ids.kind_of(request.snapshot_id) is not Kind.SNAPSHOT:
            return csi.ListSnapshotsResponse()
        return await (await self._link(request.snapshot_id)).ask("ListSnapshots", request)

    async def _holder(self, id_: str) -> str:
        await self._placement.caught_up()
        if node := routes.holder_of(self._ledger, id_):
            return node
        raise NotFound(f"{id_[:256]!r} is not an ID of this driver")

    async def _link(self, id_: str) -> Link:
        return self._links.to(await self._holder(id_))

    async def _list(self, method: str, request: Any, reply: Any) -> Any:
        """Node by node. A token is the node to go on with, a slash, and that node's own token. A node that
        cannot be reached is an error, as its volumes would otherwise seem to be gone."""
        if (most := request.max_entries) < 0:
            raise InvalidRequest("max_entries is negative")
        first, slash, token = request.starting_token.partition("/")
        if request.starting_token and not slash:
            raise Busy("starting_token is not one that this driver gave; start again without it")
        await self._placement.caught_up()
        for node in sorted(node for node in self._ledger.nodes if node >= first):
            request.starting_token = token if node == first else ""
            while True:
                if most and len(reply.entries) >= most:
                    reply.next_token = f"{node}/{request.starting_token}"
                    return reply
                request.max_entries = min(most - len(reply.entries), _PAGE_ENTRIES) if most else _PAGE_ENTRIES
                page = await self._links.to(node).ask(method, request)
                reply.entries.extend(page.entries)
                request.starting_token = page.next_token
                if not page.next_token:
                    break
        return reply
