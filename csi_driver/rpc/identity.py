"""The Identity service. It touches no disk, so it answers whatever hangs."""

import logging
from collections.abc import Iterable

from google.protobuf.wrappers_pb2 import BoolValue

from csi_driver import DRIVER_NAME, VERSION
from csi_driver.diagnostics.abilities import Abilities
from csi_driver.errors import HeadroomError
from csi_proto import csi_pb2 as csi

log = logging.getLogger(__name__)


class IdentityService:
    def __init__(self, classes: Iterable[str] = ()) -> None:
        self._classes = " ".join(classes)

    def GetPluginInfo(self, request: csi.GetPluginInfoRequest) -> csi.GetPluginInfoResponse:
        manifest = {"layouts": "", "features": "total-capacity", "classes": self._classes}
        try:
            node = Abilities()
            manifest |= {"layouts": " ".join(node.layouts()), "features": " ".join(node.features())}
        except (HeadroomError, OSError) as error:  # Sidecars ask only for the name, and stop without it.
            log.warning("cannot tell what this node can do: %s", error)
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
