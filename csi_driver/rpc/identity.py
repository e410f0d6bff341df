"""The Identity service. It touches no disk, so it answers whatever hangs."""

from google.protobuf.wrappers_pb2 import BoolValue

from csi_driver import DRIVER_NAME, VERSION
from csi_proto import csi_pb2 as csi


class Identity:
    def GetPluginInfo(self, request: csi.GetPluginInfoRequest) -> csi.GetPluginInfoResponse:
        manifest = {"features": "total-capacity"}
        return csi.GetPluginInfoResponse(name=DRIVER_NAME, vendor_version=VERSION, manifest=manifest)

    def GetPluginCapabilities(
        self, request: csi.GetPluginCapabilitiesRequest
    ) -> csi.GetPluginCapabilitiesResponse:
        service, expansion = csi.PluginCapability.Service, csi.PluginCapability.VolumeExpansion
        return csi.GetPluginCapabilitiesResponse(
            capabilities=[
                csi.PluginCapability(service=service(type=service.CONTROLLER_SERVICE)),
                csi.PluginCapability(service=service(type=service.VOLUME_ACCESSIBILITY_CONSTRAINTS)),
                csi.PluginCapability(volume_expansion=expansion(type=expansion.ONLINE)),
            ]
        )

    def Probe(self, request: csi.ProbeRequest) -> csi.ProbeResponse:
        return csi.ProbeResponse(ready=BoolValue(value=True))
