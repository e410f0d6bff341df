"""The Controller service, for this node's own disks."""

from google.protobuf.wrappers_pb2 import Int64Value

from csi_driver.capacity.figures import Figures, round_up
from csi_driver.diagnostics import health
from csi_driver.diagnostics.overview import figures_of
from csi_driver.engine import Runner
from csi_driver.errors import Exhausted, InvalidRequest, NotFound
from csi_driver.metadata import Kind, ids
from csi_driver.rpc import replies, requests
from csi_driver.rpc.calls import Options
from csi_driver.rpc.parameters import NAMES, must_be_encrypted, volume_options
from csi_driver.rpc.requests import KUBERNETES_PREFIX, Unsupported
from csi_driver.volumes import create, delete, expand, snapshot
from csi_driver.volumes.attach import access
from csi_proto import csi_pb2 as csi

_RPC = csi.ControllerServiceCapability.RPC
# ControllerExpandVolume is served for the cluster's controller. It is not listed, as an orchestrator would
# send it to any node, while NodeExpandVolume always reaches the right one.
CAPABILITIES = (
    _RPC.CREATE_DELETE_VOLUME,
    _RPC.LIST_VOLUMES,
    _RPC.GET_CAPACITY,
    _RPC.GET_VOLUME,
    _RPC.VOLUME_CONDITION,
    _RPC.CREATE_DELETE_SNAPSHOT,
    _RPC.LIST_SNAPSHOTS,
    _RPC.CLONE_VOLUME,
    _RPC.SINGLE_NODE_MULTI_WRITER,
)
HEALTH_CAPABILITIES = (_RPC.GET_VOLUME_HEALTH, _RPC.LIST_VOLUME_HEALTH)
_PARAMETERS = ("class", "hints", "infoFile", *NAMES)


class ControllerService:
    def __init__(self, runner: Runner, options: Options) -> None:
        self._runner, self._node = runner, runner.node
        self._capabilities = CAPABILITIES + HEALTH_CAPABILITIES * options.advertise_health
        self._as_requested = options.snapshot_size_as_requested
        self._label = runner.node.node_label
        self._default_class = runner.node.config.default_class or ""

    def ControllerGetCapabilities(
        self, request: csi.ControllerGetCapabilitiesRequest
    ) -> csi.ControllerGetCapabilitiesResponse:
        capabilities = [csi.ControllerServiceCapability(rpc=_RPC(type=each)) for each in self._capabilities]
        return csi.ControllerGetCapabilitiesResponse(capabilities=capabilities)

    def GetCapacity(self, request: csi.GetCapacityRequest) -> csi.GetCapacityResponse:
        parameters = requests.parameters(request.parameters, *_PARAMETERS, "capacity")
        hints, _ = requests.placement(parameters)
        name = parameters.get("class", self._default_class)
        settings = self._node.config.classes.get(name)
        suits = not must_be_encrypted(parameters) or (settings and settings.encrypted)
        if parameters.get("capacity", "total") != "total":
            raise InvalidRequest("the parameter capacity can only be 'total'")
        figures, smallest = Figures(), 0
        try:
            accesses = [requests.access(each, mode_needed=False) for each in request.volume_capabilities]
        except Unsupported:
            volume_options(parameters, ())
        else:
            volume_options(parameters, accesses)
            if suits and requests.is_here(request.accessible_topology, self._label):
                figures = figures_of(self._node, name, hints)
            if figures.total:
                smallest = round_up(access.min_bytes(each.resolved(None) for each in accesses), figures.step)
        return csi.GetCapacityResponse(
            available_capacity=figures.total if "capacity" in parameters else figures.available,
            total_capacity=figures.total,
            maximum_volume_size=Int64Value(value=figures.available if figures.available >= smallest else 0),
            minimum_volume_size=Int64Value(value=smallest),
        )

    def CreateVolume(self, request: csi.CreateVolumeRequest) -> csi.CreateVolumeResponse:
        parameters = requests.parameters(request.parameters, *_PARAMETERS)
        hints, info_file = requests.placement(parameters)
        if request.mutable_parameters:
            raise InvalidRequest("this driver has no mutable parameters")
        accesses = requests.accesses(request.volume_capabilities)
        order = create.CreateRequest(
            name=requests.name(request.name),
            class_name=parameters.get("class", self._default_class),
            sizes=requests.sizes(request.capacity_range),
            accesses=accesses,
            source=_source(request),
            claim=parameters.get(f"{KUBERNETES_PREFIX}pvc/name", ""),
            namespace=parameters.get(f"{KUBERNETES_PREFIX}pvc/namespace", ""),
            hints=hints,
            info_file=info_file,
            encrypted=must_be_encrypted(parameters),
            options=volume_options(parameters, accesses),
        )
        requisite = request.accessibility_requirements.requisite
        if requisite and not any(requests.is_here(topology, self._label) for topology in requisite):
            raise Exhausted(f"the requisite topology leaves out this node, {self._node}")
        volume = create.create_volume(self._runner, order)
        return csi.CreateVolumeResponse(volume=replies.volume(volume, self._label))

    def DeleteVolume(self, request: csi.DeleteVolumeRequest) -> csi.DeleteVolumeResponse:
        delete.delete(self._runner, requests.required(request.volume_id, "volume_id"), Kind.VOLUME)
        return csi.DeleteVolumeResponse()

    def ControllerExpandVolume(
        self, request: csi.ControllerExpandVolumeRequest
    ) -> csi.ControllerExpandVolumeResponse:
        id_ = requests.required(request.volume_id, "volume_id")
        if not request.HasField("capacity_range"):
            raise InvalidRequest("capacity_range is required")
        volume = expand.expand(self._runner, id_, requests.sizes(request.capacity_range))
        return csi.ControllerExpandVolumeResponse(capacity_bytes=volume.size_bytes)

    def ValidateVolumeCapabilities(
        self, request: csi.ValidateVolumeCapabilitiesRequest
    ) -> csi.ValidateVolumeCapabilitiesResponse:
        id_ = requests.required(request.volume_id, "volume_id")
        parameters = requests.parameters(request.parameters, *_PARAMETERS)
        hints, _ = requests.placement(parameters)
        problems: list[str | None] = []
        try:
            accesses = requests.accesses(request.volume_capabilities)
        except Unsupported as error:
            accesses, problems = (), [str(error)]
        volume = self._node.lookup.get(id_, Kind.VOLUME)
        record = volume.record
        problems += [access.mismatch(each.resolved(record), record, volume.size_bytes) for each in accesses]
        if parameters.get("class", record.class_name) != record.class_name:
            problems.append(f"the volume is of class {record.class_name}")
        if not set(hints.required) <= set(volume.hints.required):
            problems.append(f"the volume has the hints {record.hints!r}")
        if must_be_encrypted(parameters) and not record.is_encrypted:
            problems.append("the volume is not encrypted")
        if any(asked := volume_options(parameters, accesses)) and not asked.holds_for(record):
            problems.append("the volume has other ceilings, mkfsOptions or rootMode")
        if request.mutable_parameters:
            problems.append("this driver has no mutable parameters")
        if any(problems):
            return csi.ValidateVolumeCapabilitiesResponse(message="; ".join(filter(None, problems)))
        confirmed = csi.ValidateVolumeCapabilitiesResponse.Confirmed(
            volume_context=request.volume_context,
            volume_capabilities=request.volume_capabilities,
            parameters=request.parameters,
        )
        return csi.ValidateVolumeCapabilitiesResponse(confirmed=confirmed)

    def ListVolumes(self, request: csi.ListVolumesRequest) -> csi.ListVolumesResponse:
        volumes = self._node.lookup.listing(Kind.VOLUME)
        page, token = replies.page(volumes, Kind.VOLUME, request.starting_token, request.max_entries)
        reply = csi.ListVolumesResponse(next_token=token)
        examiner = health.Examiner(self._node)
        for volume in page:
            condition = replies.condition(examiner.condition_of(volume))
            status = csi.ListVolumesResponse.VolumeStatus(volume_condition=condition)
            reply.entries.add(volume=replies.volume(volume, self._label), status=status)
        return reply

    def ControllerGetVolume(self, request: csi.ControllerGetVolumeRequest) -> csi.ControllerGetVolumeResponse:
        volume, condition = health.examine(self._node, requests.required(request.volume_id, "volume_id"))
        status = csi.ControllerGetVolumeResponse.VolumeStatus(volume_condition=replies.condition(condition))
        return csi.ControllerGetVolumeResponse(volume=replies.volume(volume, self._label), status=status)

    def ControllerGetVolumeHealth(
        self, request: csi.ControllerGetVolumeHealthRequest
    ) -> csi.ControllerGetVolumeHealthResponse:
        volume, condition = health.examine(self._node, requests.required(request.volume_id, "volume_id"))
        return csi.ControllerGetVolumeHealthResponse(
            volume_health=replies.volume_health(volume.id, condition)
        )

    def ControllerListVolumeHealth(
        self, request: csi.ControllerListVolumeHealthRequest
    ) -> csi.ControllerListVolumeHealthResponse:
        abnormal = [pair for pair in health.of_all_volumes(self._node) if pair[1].abnormal]
        volumes, conditions = [volume for volume, _ in abnormal], {volume.id: c for volume, c in abnormal}
        page, token = replies.page(volumes, Kind.VOLUME, request.starting_token, request.max_entries)
        entries = [replies.volume_health(volume.id, conditions[volume.id]) for volume in page]
        return csi.ControllerListVolumeHealthResponse(entries=entries, next_token=token)

    def CreateSnapshot(self, request: csi.CreateSnapshotRequest) -> csi.CreateSnapshotResponse:
        requests.parameters(request.parameters)
        name = requests.name(request.name)
        source = requests.required(request.source_volume_id, "source_volume_id")
        taken = snapshot.create_snapshot(self._runner, name, source)
        return csi.CreateSnapshotResponse(snapshot=replies.snapshot(taken, self._as_requested))

    def DeleteSnapshot(self, request: csi.DeleteSnapshotRequest) -> csi.DeleteSnapshotResponse:
        delete.delete(self._runner, requests.required(request.snapshot_id, "snapshot_id"), Kind.SNAPSHOT)
        return csi.DeleteSnapshotResponse()

    def ListSnapshots(self, request: csi.ListSnapshotsRequest) -> csi.ListSnapshotsResponse:
        matching = [
            each
            for each in self._node.lookup.listing(Kind.SNAPSHOT)
            if request.snapshot_id in ("", each.id) and request.source_volume_id in ("", each.record.source)
        ]
        page, token = replies.page(matching, Kind.SNAPSHOT, request.starting_token, request.max_entries)
        snapshots = (replies.snapshot(each, self._as_requested) for each in page)
        entries = [csi.ListSnapshotsResponse.Entry(snapshot=each) for each in snapshots]
        return csi.ListSnapshotsResponse(entries=entries, next_token=token)


def _source(request: csi.CreateVolumeRequest) -> str:
    if not request.HasField("volume_content_source"):
        return ""
    source = request.volume_content_source
    kind = Kind.SNAPSHOT if source.HasField("snapshot") else Kind.VOLUME
    id_ = requests.required(source.snapshot.snapshot_id or source.volume.volume_id, "the ID of the source")
    if ids.kind_of(id_) is not kind:
        raise NotFound(f"{id_!r} is not the ID of a {kind.noun}")
    return id_
