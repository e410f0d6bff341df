"""The Node service."""

from pathlib import Path

from csi_driver.diagnostics import health
from csi_driver.engine import Runner
from csi_driver.errors import InvalidRequest, NotFound
from csi_driver.rpc import replies, requests
from csi_driver.rpc.calls import Options
from csi_driver.volumes import expand
from csi_driver.volumes.attach import detach, publish, stage
from csi_proto import csi_pb2 as csi

_RPC = csi.NodeServiceCapability.RPC
_CAPABILITIES = (
    _RPC.STAGE_UNSTAGE_VOLUME,
    _RPC.GET_VOLUME_STATS,
    _RPC.VOLUME_CONDITION,
    _RPC.EXPAND_VOLUME,
    _RPC.SINGLE_NODE_MULTI_WRITER,
)
_HEALTH_CAPABILITIES = (_RPC.GET_VOLUME_HEALTH, _RPC.GET_STORAGE_HEALTH)


class NodeService:
    def __init__(self, runner: Runner, options: Options) -> None:
        self._runner, self._node = runner, runner.node
        self._capabilities = _CAPABILITIES + _HEALTH_CAPABILITIES * options.advertise_health

    def NodeGetCapabilities(self, request: csi.NodeGetCapabilitiesRequest) -> csi.NodeGetCapabilitiesResponse:
        capabilities = [csi.NodeServiceCapability(rpc=_RPC(type=each)) for each in self._capabilities]
        return csi.NodeGetCapabilitiesResponse(capabilities=capabilities)

    def NodeGetInfo(self, request: csi.NodeGetInfoRequest) -> csi.NodeGetInfoResponse:
        topology = replies.topology(self._node.node_label)
        return csi.NodeGetInfoResponse(node_id=self._node.node_id, accessible_topology=topology)

    def NodeStageVolume(self, request: csi.NodeStageVolumeRequest) -> csi.NodeStageVolumeResponse:
        id_ = requests.required(request.volume_id, "volume_id")
        path = requests.path(request.staging_target_path, "staging_target_path")
        access = requests.access(request.volume_capability)
        stage.stage(self._runner, id_, path, access, requests.passphrases(request.secrets))
        return csi.NodeStageVolumeResponse()

    def NodeUnstageVolume(self, request: csi.NodeUnstageVolumeRequest) -> csi.NodeUnstageVolumeResponse:
        id_ = requests.required(request.volume_id, "volume_id")
        detach.unstage(self._node, id_, requests.path(request.staging_target_path, "staging_target_path"))
        return csi.NodeUnstageVolumeResponse()

    def NodePublishVolume(self, request: csi.NodePublishVolumeRequest) -> csi.NodePublishVolumeResponse:
        id_ = requests.required(request.volume_id, "volume_id")
        target = requests.path(request.target_path, "target_path")
        access = requests.access(request.volume_capability, request.readonly)
        # CSI makes a missing staging path a failed precondition, not a bad argument.
        staged = _staging_path(request.staging_target_path)
        publish.publish(self._runner, id_, staged, target, access)
        return csi.NodePublishVolumeResponse()

    def NodeUnpublishVolume(self, request: csi.NodeUnpublishVolumeRequest) -> csi.NodeUnpublishVolumeResponse:
        id_ = requests.required(request.volume_id, "volume_id")
        detach.unpublish(self._node, id_, requests.path(request.target_path, "target_path"))
        return csi.NodeUnpublishVolumeResponse()

    def NodeGetVolumeStats(self, request: csi.NodeGetVolumeStatsRequest) -> csi.NodeGetVolumeStatsResponse:
        id_ = requests.required(request.volume_id, "volume_id")
        usage = health.usage(self._node, id_, _volume_path(request.volume_path))
        reply = csi.NodeGetVolumeStatsResponse(volume_condition=replies.condition(usage.condition))
        if (fs := usage.filesystem) is None:
            reply.usage.add(unit=csi.VolumeUsage.BYTES, total=usage.size_bytes)
            return reply
        reply.usage.add(
            unit=csi.VolumeUsage.BYTES,
            total=fs.f_blocks * fs.f_frsize,
            used=(fs.f_blocks - fs.f_bfree) * fs.f_frsize,
            available=fs.f_bavail * fs.f_frsize,
        )
        reply.usage.add(
            unit=csi.VolumeUsage.INODES, total=fs.f_files, used=fs.f_files - fs.f_ffree, available=fs.f_favail
        )
        return reply

    def NodeGetVolumeHealth(self, request: csi.NodeGetVolumeHealthRequest) -> csi.NodeGetVolumeHealthResponse:
        """The paths are not needed. A volume that could not be mounted at them has a health too."""
        volume, condition = health.examine(self._node, requests.required(request.volume_id, "volume_id"))
        return csi.NodeGetVolumeHealthResponse(volume_health=replies.volume_health(volume.id, condition))

    def NodeGetStorageHealth(
        self, request: csi.NodeGetStorageHealthRequest
    ) -> csi.NodeGetStorageHealthResponse:
        return replies.storage_health(health.of_storage(self._node))

    def NodeExpandVolume(self, request: csi.NodeExpandVolumeRequest) -> csi.NodeExpandVolumeResponse:
        id_ = requests.required(request.volume_id, "volume_id")
        path, sizes = _volume_path(request.volume_path), requests.sizes(request.capacity_range)
        volume = expand.expand_at(self._runner, id_, path, _staging_path(request.staging_target_path), sizes)
        return csi.NodeExpandVolumeResponse(capacity_bytes=volume.size_bytes)


def _staging_path(value: str) -> Path | None:
    return requests.path(value, "staging_target_path") if value else None


def _volume_path(value: str) -> Path:
    """Where a volume is said to be. No volume is at a malformed path, and CSI calls that not found."""
    requests.required(value, "volume_path")
    try:
        return requests.path(value, "volume_path")
    except InvalidRequest as error:
        raise NotFound(str(error)) from error
