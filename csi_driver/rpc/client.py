"""Asking a running driver for its figures."""

from collections import Counter

import grpc

from csi_driver.diagnostics.overview import ClassRow
from csi_driver.errors import ConfigError, Unavailable
from csi_proto import csi_pb2 as csi
from csi_proto.csi_pb2_grpc import ControllerStub, IdentityStub

TIMEOUT_SECONDS = 90
PAGE_VOLUMES = 500


def class_rows(endpoint: str) -> list[ClassRow]:
    if not endpoint.startswith("unix:///"):
        raise ConfigError("the endpoint must be unix:///PATH")
    try:
        with grpc.insecure_channel(endpoint) as channel:
            plugin = IdentityStub(channel).GetPluginInfo(csi.GetPluginInfoRequest(), timeout=TIMEOUT_SECONDS)
            if "classes" not in plugin.manifest:
                raise ConfigError(
                    f"{plugin.name} {plugin.vendor_version} at {endpoint} does not list its classes"
                )
            controller = ControllerStub(channel)
            counts = _counts(controller)
            return [_row(controller, name, counts[name]) for name in plugin.manifest["classes"].split()]
    except grpc.RpcError as error:
        raise Unavailable(f"no answer from a driver at {endpoint}: {error.details()}") from error


def _counts(controller: ControllerStub) -> Counter[str]:
    counts: Counter[str] = Counter()
    request = csi.ListVolumesRequest(max_entries=PAGE_VOLUMES)
    while True:
        page = controller.ListVolumes(request, timeout=TIMEOUT_SECONDS)
        counts.update(entry.volume.volume_context["class"] for entry in page.entries)
        if not page.next_token:
            return counts
        request.starting_token = page.next_token


def _row(controller: ControllerStub, name: str, volumes: int) -> ClassRow:
    reply = controller.GetCapacity(
        csi.GetCapacityRequest(parameters={"class": name}), timeout=TIMEOUT_SECONDS
    )
    return ClassRow(
        class_name=name, total=reply.total_capacity, available=reply.available_capacity, volumes=volumes
    )
