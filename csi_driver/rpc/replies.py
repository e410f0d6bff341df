"""The driver's own values as CSI messages."""

from google.protobuf.timestamp_pb2 import Timestamp

from csi_driver import TOPOLOGY_KEY
from csi_driver.errors import Busy, InvalidRequest
from csi_driver.volumes import ids, info
from csi_driver.volumes.conditions import Condition
from csi_driver.volumes.inventory import Volume
from csi_driver.volumes.records import State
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


def snapshot(of: Volume) -> csi.Snapshot:
    seconds, nanos = divmod(of.record.taken_ns, 10**9)
    return csi.Snapshot(
        snapshot_id=of.id,
        source_volume_id=of.record.source,
        size_bytes=of.size_bytes,
        creation_time=Timestamp(seconds=seconds, nanos=nanos),
        ready_to_use=of.record.state is State.READY,
    )


def condition(of: Condition) -> csi.VolumeCondition:
    return csi.VolumeCondition(abnormal=of.abnormal, message=str(of))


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
