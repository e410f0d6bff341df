"""Kubernetes' PersistentVolumes: reading a list of them, and writing one."""

import json
import re
from typing import Any, BinaryIO, Literal

import msgspec

from csi_driver import DRIVER_NAME, TOPOLOGY_KEY
from csi_driver.errors import InvalidRequest
from csi_driver.metadata import RAW
from csi_driver.node import Volume
from csi_driver.volumes import info

MAX_LIST_BYTES = 1 << 30


class _Source(msgspec.Struct, rename="camel"):
    driver: str
    volume_handle: str


class _Spec(msgspec.Struct):
    csi: _Source | None = None


class _Item(msgspec.Struct):
    spec: _Spec
    # The API's own lists leave it out.
    kind: Literal["PersistentVolume"] = "PersistentVolume"


class _Paging(msgspec.Struct):
    more: str = msgspec.field(name="continue", default="")


class _List(msgspec.Struct):
    kind: Literal["List", "PersistentVolumeList"]
    items: list[_Item]
    metadata: _Paging = msgspec.field(default_factory=_Paging)


def handles_in(file: BinaryIO) -> set[str]:
    """Anything but a whole list of PersistentVolumes is refused: it would make orphans of volumes in use."""
    data = file.read(MAX_LIST_BYTES + 1)
    try:
        if len(data) > MAX_LIST_BYTES:
            raise ValueError(f"it is larger than {MAX_LIST_BYTES} bytes")
        listing = msgspec.convert(json.loads(data), _List)
        if listing.metadata.more:
            raise ValueError("it is only one page of the list")
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{file.name} is not the output of `kubectl get pv -o json`: {error}") from error
    sources = filter(None, (item.spec.csi for item in listing.items))
    return {source.volume_handle for source in sources if source.driver == DRIVER_NAME}


def storage_class_of(class_name: str) -> str:
    """As the chart names it."""
    if class_name == "default":
        return "headroom"
    return re.sub("[^a-z0-9]+", "-", f"headroom-{class_name.lower()}").removesuffix("-")


def manifest(volume: Volume, node_label: str, storage_class: str) -> dict[str, Any]:
    """Retained, so that no mistake with a claim deletes data that was only just brought in."""
    record = volume.record
    source = {"driver": DRIVER_NAME, "volumeHandle": volume.id, "volumeAttributes": info.context(volume)}
    term = {"matchExpressions": [{"key": TOPOLOGY_KEY, "operator": "In", "values": [node_label]}]}
    spec = {
        "capacity": {"storage": str(volume.size_bytes)},
        "accessModes": ["ReadWriteOnce"],
        "volumeMode": "Block" if record.content == RAW else "Filesystem",
        "persistentVolumeReclaimPolicy": "Retain",
        "storageClassName": storage_class,
        "csi": source if record.content == RAW else source | {"fsType": record.content},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
    }
    if record.claim:
        spec["claimRef"] = {"namespace": record.namespace, "name": record.claim}
    # By this the provisioner takes it for its own, and deletes the volume if the policy is ever Delete.
    metadata = {"name": record.name, "annotations": {"pv.kubernetes.io/provisioned-by": DRIVER_NAME}}
    return {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec}
