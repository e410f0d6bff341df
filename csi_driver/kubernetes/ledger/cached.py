"""The little that the ledger keeps of each object in the API.

`node` is a topology value, as `ids.node_label` gives it, or empty for an object that is on no node.
"""

import msgspec

from csi_driver.kubernetes.report import Report

# A namespace and a name. The namespace is empty for objects that have none.
Key = tuple[str, str]


class _Cached(msgspec.Struct, frozen=True, gc=False):
    node: str


class StorageClass(_Cached, frozen=True):
    ours: bool = True
    # Empty for the node's default class.
    class_name: str = ""
    # The smallest volume that its filesystem fits into.
    min_bytes: int = 1
    # Why the driver would refuse every claim of it.
    problem: str = ""
    required_hints: str = ""
    # Groups are written `@NAME`, and volumes by their names in LVM.
    groups: tuple[str, ...] = ()
    required_apart: tuple[str, ...] = ()
    near: tuple[str, ...] = ()
    locations: tuple[str, ...] = ()


class Source(msgspec.Struct, frozen=True, gc=False):
    key: Key
    is_snapshot: bool


class Claim(_Cached, frozen=True):
    """`node` is the one that a scheduler has selected."""

    uid: str
    storage_class: str
    size_bytes: int
    block: bool = False
    # The name of its PersistentVolume, once it is bound.
    volume: str = ""
    source: Source | None = None
    # The driver has refused to grow it to `size_bytes`.
    refused: bool = False
    deleting: bool = False
    # While it has a node and no volume: when it was last written to, if that is known.
    written: float | None = None
    # A populator makes a second claim, and later gives its volume to the first. The first `awaits` what
    # the second `fills`.
    awaits: str = ""
    fills: str = ""

    @property
    def csi_name(self) -> str:
        """What the provisioner calls its volume, to the driver and in the API."""
        return f"pvc-{self.uid}"


class Deletion(msgspec.Struct, frozen=True, gc=False):
    """An object has been deleted, nothing uses it, and it waits for its node to remove it."""

    version: str
    other_finalizers: tuple[str, ...]


class Volume(_Cached, frozen=True):
    lv_name: str
    class_name: str
    size_bytes: int
    storage_class: str = ""
    claim: Key | None = None
    created: float = 0
    # It names its claim without a UID, as an adopted volume does until Kubernetes has bound the two.
    awaits_claim: bool = False
    uid: str = ""
    # Its claim has gone. Another may have that name by now.
    released: bool = False
    # Its volume group. Empty if that is not known, as after an import.
    group: str = ""
    deletion: Deletion | None = None


class Snapshot(_Cached, frozen=True):
    """A VolumeSnapshotContent."""

    uid: str
    # The VolumeSnapshot that it is or was for. Another may have that name by now.
    named: Key
    csi_name: str
    source_lv_name: str
    # These two are not known until it is taken.
    lv_name: str = ""
    size_bytes: int = 0
    failed: bool = False
    created: float = 0
    deletion: Deletion | None = None


class SnapshotName(_Cached, frozen=True):
    """A VolumeSnapshot."""

    # The name of the VolumeSnapshotContent that it is bound to.
    content: str


class Lease(_Cached, frozen=True):
    report: Report
    renewed: float


class Pod(_Cached, frozen=True):
    """One that has no node yet. Only the controller follows these."""

    claims: tuple[Key, ...]


class Unreadable(msgspec.Struct, frozen=True):
    """Stands for an object that could not be read."""

    reason: str


Cached = StorageClass | Claim | Volume | Snapshot | SnapshotName | Lease | Pod

# Those of the ledger.
KINDS: dict[type[Cached], str] = {
    StorageClass: "StorageClasses",
    Claim: "PersistentVolumeClaims",
    Volume: "PersistentVolumes",
    Snapshot: "VolumeSnapshotContents",
    SnapshotName: "VolumeSnapshots",
    Lease: "Leases",
}
NAMES = KINDS | {Pod: "waiting Pods"}
