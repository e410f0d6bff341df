"""From objects of the API to the parts that matter here. None stands for an object of another driver.

Names that many objects repeat are interned, which saves a large ledger much of its memory.
"""

import re
from dataclasses import dataclass
from datetime import datetime
from sys import intern

import msgspec

from csi_driver import DRIVER_NAME, TOPOLOGY_KEY
from csi_driver.capacity import Hints
from csi_driver.errors import InvalidRequest
from csi_driver.host.filesystems import DEFAULT_FILESYSTEM, FILESYSTEMS
from csi_driver.kubernetes import report
from csi_driver.kubernetes.api import Object
from csi_driver.kubernetes.ledger import cached
from csi_driver.kubernetes.ledger.quantities import bytes_of
from csi_driver.metadata import ids

SELECTED_NODE = "volume.kubernetes.io/selected-node"
SNAPSHOT_GROUP = "snapshot.storage.k8s.io"
# On a VolumeSnapshotContent: the node of a snapshot that is not on the one that its ID names.
SNAPSHOT_NODE = "snapshot.storage.kubernetes.io/managed-by"
PROVISIONER_FINALIZER = "external-provisioner.volume.kubernetes.io/finalizer"
SNAPSHOTTER_FINALIZER = "snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection"
SNAPSHOT_DELETED = "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted"
NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")
# Velero's data mover keeps a claim waiting by a selector with this label, which no volume has yet.
_VELERO_RESTORE = "velero.io/dynamic-pv-restore"
# Other populators end the name of their own claim with the UID of the claim that waits.
_ENDS_WITH_UID = re.compile(r".*-([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})")


def key_of(item: Object) -> cached.Key:
    return _key(item["metadata"])


def _key(reference: Object) -> cached.Key:
    return intern(reference.get("namespace", "")), intern(reference.get("name", ""))


def claim_path(key: cached.Key) -> str:
    return "/api/v1/namespaces/{}/persistentvolumeclaims/{}".format(*key)


def storage_class(item: Object) -> cached.StorageClass:
    if item["provisioner"] != DRIVER_NAME:
        return cached.StorageClass("", ours=False)
    parameters = item.get("parameters", {})
    filesystem = FILESYSTEMS.get(parameters.get("csi.storage.k8s.io/fstype"), FILESYSTEMS[DEFAULT_FILESYSTEM])
    text = parameters.get("hints", "")
    try:
        hints, problem = Hints.parse(text), ""
    except InvalidRequest as error:
        hints, problem = Hints(), str(error)
    near = hints.values("near")
    return cached.StorageClass(
        "",
        class_name=parameters.get("class", ""),
        min_bytes=filesystem.min_bytes,
        problem=problem,
        required_hints=str(hints.required),
        groups=tuple(sorted(hints.names)),
        required_apart=tuple(hints.required.values("apart")),
        near=tuple(each if each.startswith("@") else ids.lv_name_of(each) for each in near),
        locations=tuple(hints.values("location")),
    )


def claim(item: Object) -> cached.Claim:
    metadata, spec, status = item["metadata"], item["spec"], item.get("status", {})
    annotations = metadata.get("annotations", {})
    selected = annotations.get(SELECTED_NODE) if status.get("phase") != "Lost" else None
    class_name = annotations.get("volume.beta.kubernetes.io/storage-class") or spec.get(
        "storageClassName", ""
    )
    size_bytes = bytes_of(spec["resources"]["requests"]["storage"])
    reference = spec.get("dataSourceRef") or spec.get("dataSource") or {}
    source = _source(metadata["namespace"], reference)
    awaits, fills = _populating(item, by_populator=bool(reference) and source is None)
    return cached.Claim(
        node=intern(ids.node_label(selected)) if selected else "",
        uid=metadata["uid"],
        storage_class=intern(class_name),
        size_bytes=size_bytes,
        block=spec.get("volumeMode") == "Block",
        volume=intern(spec.get("volumeName", "")),
        source=source,
        refused=status.get("allocatedResourceStatuses", {}).get("storage", "").endswith("ResizeInfeasible"),
        deleting="deletionTimestamp" in metadata,
        written=_last_written(metadata) if selected and "volumeName" not in spec else None,
        awaits=awaits and f"{awaits}/{class_name}/{size_bytes}",
        fills=fills and f"{fills}/{class_name}/{size_bytes}",
    )


def _last_written(metadata: Object) -> float | None:
    times = (each["time"] for each in metadata.get("managedFields", []) if each.get("time"))
    return max(map(_seconds, times), default=None)


def _populating(item: Object, by_populator: bool) -> tuple[str, str]:
    """What a claim waits for, and what it fills. Only class and size link Velero's two claims."""
    metadata = item["metadata"]
    if by_populator:
        return metadata["uid"], ""
    if _VELERO_RESTORE in item["spec"].get("selector", {}).get("matchLabels", {}):
        return "velero", ""
    if any(owner["kind"] == "DataDownload" for owner in metadata.get("ownerReferences", [])):
        return "", "velero"
    named = _ENDS_WITH_UID.fullmatch(metadata["name"])
    return "", named[1] if named else ""


def _source(namespace: str, reference: Object) -> cached.Source | None:
    kind = reference.get("apiGroup") or "", reference.get("kind")
    if kind not in (("", "PersistentVolumeClaim"), (SNAPSHOT_GROUP, "VolumeSnapshot")):
        return None
    return cached.Source((reference.get("namespace") or namespace, reference["name"]), bool(kind[0]))


def volume(item: Object) -> cached.Volume | None:
    spec = item["spec"]
    csi, reference = spec.get("csi", {}), spec.get("claimRef")
    if csi.get("driver") != DRIVER_NAME:
        return None
    # The affinity says where it is now, and the ID only where it was made.
    nodes = (
        value
        for term in spec.get("nodeAffinity", {}).get("required", {}).get("nodeSelectorTerms", [])
        for expression in term.get("matchExpressions", [])
        if (expression["key"], expression["operator"]) == (TOPOLOGY_KEY, "In")
        for value in expression["values"]
    )
    made_on, phase = ids.node_of(csi["volumeHandle"]), item.get("status", {}).get("phase")
    node, attributes = next(nodes, made_on), csi.get("volumeAttributes", {})
    return cached.Volume(
        node=intern(node),
        lv_name=intern(ids.lv_name_of(csi["volumeHandle"])),
        class_name=intern(attributes.get("class", "")),
        size_bytes=bytes_of(spec["capacity"]["storage"]),
        storage_class=intern(spec.get("storageClassName", "")),
        claim=_key(reference) if reference else None,
        created=_seconds(item["metadata"]["creationTimestamp"]),
        awaits_claim=bool(reference) and "uid" not in reference,
        uid=item["metadata"]["uid"],
        released=phase in ("Released", "Failed"),
        group=intern(attributes.get("volumeGroup", "")) if node == made_on else "",
        deletion=None if phase == "Bound" else _deletion(item["metadata"], PROVISIONER_FINALIZER),
    )


def _deletion(metadata: Object, finalizer: str) -> cached.Deletion | None:
    finalizers = metadata.get("finalizers", ())
    if "deletionTimestamp" not in metadata or finalizer not in finalizers:
        return None
    others = tuple(each for each in finalizers if each != finalizer)
    return cached.Deletion(metadata["resourceVersion"], others)


def snapshot(content: Object) -> cached.Snapshot | None:
    metadata, spec, status = content["metadata"], content["spec"], content.get("status", {})
    if spec["driver"] != DRIVER_NAME:
        return None
    id_ = status.get("snapshotHandle") or spec["source"].get("snapshotHandle", "")
    source_id = spec["source"].get("volumeHandle", "")
    node = metadata.get("labels", {}).get(SNAPSHOT_NODE)
    reference = spec["volumeSnapshotRef"]
    # By the snapshotter's own rule.
    is_unused = SNAPSHOT_DELETED in metadata.get("annotations", {}) or not reference.get("uid")
    return cached.Snapshot(
        node=ids.node_label(node) if node else ids.node_of(id_ or source_id),
        uid=metadata["uid"],
        named=_key(reference),
        csi_name=f"snapshot-{reference.get('uid')}",
        source_lv_name=ids.lv_name_of(source_id),
        lv_name=ids.lv_name_of(id_),
        size_bytes=status.get("restoreSize", 0),
        failed="error" in status,
        created=_seconds(metadata["creationTimestamp"]),
        deletion=_deletion(metadata, SNAPSHOTTER_FINALIZER) if is_unused else None,
    )


def snapshot_name(item: Object) -> cached.SnapshotName:
    return cached.SnapshotName("", item.get("status", {}).get("boundVolumeSnapshotContentName", ""))


def lease(item: Object) -> cached.Lease:
    found = msgspec.json.decode(item["metadata"]["annotations"][report.KEY], type=report.Report)
    # A node can write only a Lease that it holds.
    if found.node != item["spec"]["holderIdentity"]:
        raise InvalidRequest(f"{item['spec']['holderIdentity']} reports for another node")
    for name, of in found.classes.items():
        volumes = (report.Listed(intern(it.lv_name), intern(it.name), it.size_bytes) for it in of.volumes)
        found.classes[name] = msgspec.structs.replace(of, volumes=tuple(volumes))
    return cached.Lease(ids.node_label(found.node), found, _seconds(item["spec"]["renewTime"]))


def waiting_pod(item: Object) -> cached.Pod | None:
    claims = tuple(dict.fromkeys(msgspec.convert(item, PodObject).pod.claims))
    return cached.Pod("", claims) if claims and "deletionTimestamp" not in item["metadata"] else None


def _seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


@dataclass(frozen=True)
class Pod:
    uid: str
    claims: tuple[cached.Key, ...]


class _Metadata(msgspec.Struct):
    name: str
    namespace: str
    uid: str


class _ClaimReference(msgspec.Struct, rename="camel"):
    claim_name: str


class _Volume(msgspec.Struct, rename="camel"):
    name: str
    persistent_volume_claim: _ClaimReference | None = None
    ephemeral: dict[str, object] | None = None


class _Spec(msgspec.Struct):
    volumes: list[_Volume] = []


class PodObject(msgspec.Struct):
    metadata: _Metadata
    spec: _Spec

    @property
    def pod(self) -> Pod:
        names = [
            each.persistent_volume_claim.claim_name
            if each.persistent_volume_claim
            else f"{self.metadata.name}-{each.name}"
            for each in self.spec.volumes
            if each.persistent_volume_claim or each.ephemeral is not None
        ]
        return Pod(self.metadata.uid, tuple((self.metadata.namespace, name) for name in names))
