"""The driver's own values as CSI messages."""

from collections.abc import Callable, Iterable

from google.protobuf.timestamp_pb2 import Timestamp

from csi_driver import TOPOLOGY_KEY
from csi_driver.diagnostics.health import GROUP_UNREACHABLE
from csi_driver.errors import Busy, InvalidRequest
from csi_driver.health.conditions import Condition, combined
from csi_driver.metadata import State, ids
from csi_driver.node import Volume
from csi_driver.volumes import info
from csi_proto import csi_pb2 as csi


def topology(node_label: str) -> csi.Topology:
    return csi.Topology(segments={TOPOLOGY_KEY: node_label})


def volume(of: Volume, node_label: str) -> csi.Volume:
    reply = csi.Volume(
        volume_id=of.id,
        capacity_bytes=of.size_bytes,
        volume_context=info.context(of),
        accessible_topology=[topology(node_label)],
    )
    if ids.kind_of(of.record.source) is ids.Kind.SNAPSHOT:
        reply.content_source.snapshot.snapshot_id = of.record.source
    elif of.record.source:
        reply.content_source.volume.volume_id = of.record.source
    return reply


def snapshot(of: Volume, as_requested: bool) -> csi.Snapshot:
    requested_bytes = of.record.requested_bytes if as_requested else 0
    seconds, nanos = divmod(of.record.taken_ns, 10**9)
    return csi.Snapshot(
        snapshot_id=of.id,
        source_volume_id=of.record.source,
        # A request is above the size if the volume then failed to grow.
        size_bytes=min(of.size_bytes, requested_bytes or of.size_bytes),
        creation_time=Timestamp(seconds=seconds, nanos=nanos),
        ready_to_use=of.record.state is State.READY,
    )


def condition(of: Condition) -> csi.VolumeCondition:
    return csi.VolumeCondition(abnormal=of.abnormal, message=str(of))


def volume_health(id_: str, of: Condition) -> csi.VolumeHealth:
    """Never DATA_LOSS: a disk that is away may come back."""
    reply = csi.VolumeHealth(volume_id=id_)
    troubles = (of.parts or [of]) if of.abnormal else []
    for (error, reason), message in _by_kind(troubles, lambda each: each.level == "error").items():
        reply.health_statuses.add(
            status=csi.INACCESSIBLE if error else csi.DEGRADED, reason=reason, message=message
        )
    return reply


def storage_health(troubles: Iterable[Condition]) -> csi.NodeGetStorageHealthResponse:
    reply = csi.NodeGetStorageHealthResponse()
    for (gone, reason), message in _by_kind(troubles, lambda each: each.reason == GROUP_UNREACHABLE).items():
        reply.backend_health.add(
            status=csi.STORAGE_UNREACHABLE if gone else csi.STORAGE_DEGRADED, reason=reason, message=message
        )
    return reply


def _by_kind(
    troubles: Iterable[Condition], is_grave: Callable[[Condition], bool]
) -> dict[tuple[bool, str], str]:
    """CSI allows one entry for each status and reason."""
    kinds: dict[tuple[bool, str], list[Condition]] = {}
    for each in troubles:
        kinds.setdefault((is_grave(each), each.reason), []).append(each)
    return {kind: str(combined(found)) for kind, found in kinds.items()}


def page(volumes: list[Volume], kind: ids.Kind, token: str, max_entries: int) -> tuple[list[Volume], str]:
    """A token is the last ID of the page before, so it holds whatever is created or deleted meanwhile."""
    if max_entries < 0:
        raise InvalidRequest("max_entries is negative")
    if token and ids.kind_of(token) is not kind:
        raise Busy("starting_token is not one that this driver gave; start again without it")
    rest = [each for each in volumes if each.id > token]
    if 0 < max_entries < len(rest):
        return rest[:max_entries], rest[max_entries - 1].id
    return rest, ""
