"""What nodes and controllers publish, each in an annotation of its Lease. Later versions only add fields."""

import os
import re
from datetime import datetime
from typing import Annotated, Any

import msgspec

from csi_driver import DRIVER_NAME
from csi_driver.errors import ConfigError

# The Lease's annotation, and the label by which it is found: for a node, and for a replica of the controller.
KEY = f"{DRIVER_NAME}/report"
CONTROLLER_KEY = f"{DRIVER_NAME}/controller"
RENEW_SECONDS = 30.0
# It allows for a driver's restart, and for clocks that disagree a little.
STALE_SECONDS = 120.0
# An object's annotations may hold 256 KiB. The newest volumes are listed.
MAX_LISTED = 1500
MAX_NAME_CHARS = 48
MAX_HINTED = 64
MAX_APART = 32
MAX_OBSTACLE_CHARS = 256


class Listed(msgspec.Struct, frozen=True, array_like=True, gc=False):
    lv_name: str
    # The CSI name, which tells the claim or snapshot that it is for before the API has its ID.
    name: str
    size_bytes: int


class Hinted(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A class under one set of required hints. Sizes are in bytes."""

    available: int = 0
    # Why they keep every volume off this node.
    obstacle: str | None = None
    # The largest size at which two volumes are sure to get disks of their own, then three, and so on.
    apart: tuple[int, ...] = ()


class ClassReport(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """Sizes are in bytes. The figures and the list are of one moment."""

    total: int = 0
    available: int = 0
    # The sum of all its volumes and snapshots, even if the list is cut.
    granted: int = 0
    step: int = 0
    obstacle: str | None = None
    max_volumes: int = 0
    count: int = 0
    volumes: tuple[Listed, ...] = ()
    # The other classes that draw on the same disks or thin pool.
    shares_with: tuple[str, ...] = ()
    legs: int = 1
    data_legs: Annotated[int, msgspec.Meta(ge=1)] = 1
    # For one volume, on all of its legs.
    metadata_bytes: int = 0
    # By the required hints of each StorageClass that has some.
    hinted: dict[str, Hinted] = {}
    group: str = ""
    # The report lacks none of the group's volumes: the group is here or was given up, and no list is cut.
    complete: bool = False
    # What `available` rises by once wipes and copies end. A create waits for that.
    returning: int = 0
    # What a copy can then borrow beyond `available`.
    spare: int = 0
    # The group and name of its thin pool, if it has one.
    pool: str = ""

    @property
    def is_cut(self) -> bool:
        return len(self.volumes) < self.count

    def loan_bytes(self, source_bytes: int, target: "ClassReport") -> int:
        """What must stay free in this class, for one of its volumes to be copied into the target."""
        if not self.pool:
            return 0 if self.spare else self.step
        return 0 if self.pool == target.pool else max(0, source_bytes + self.metadata_bytes - self.spare)

    def raw_bytes(self, size_bytes: int, volumes: int) -> int:
        """What so many volumes of this size in all take from the disks."""
        return size_bytes * self.legs // self.data_legs + volumes * self.metadata_bytes


class Report(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    node: str
    default_class: str
    classes: dict[str, ClassReport]
    location: str = ""
    # The logical volumes whose class is not configured on their group, or whose tags cannot be read.
    classless: tuple[str, ...] = ()
    # Where it listens for the controller, and its certificates there, as PEM.
    address: str = ""
    certificates: tuple[str, ...] = ()


class ControllerReport(msgspec.Struct, frozen=True):
    certificates: tuple[str, ...]
    # Why it cannot reach each of these nodes.
    unreachable: dict[str, str] = {}


def of_controller(lease: dict[str, Any]) -> ControllerReport:
    return msgspec.json.decode(lease["metadata"]["annotations"][CONTROLLER_KEY], type=ControllerReport)


def leases_in(namespace: str) -> str:
    return f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"


def lease(holder: str, key: str, contents: Report | ControllerReport, taken: datetime) -> dict[str, Any]:
    """It has its holder's name, by which the chart's admission policy knows a node's own."""
    metadata: dict[str, Any] = {
        "name": holder,
        "labels": {key: ""},
        "annotations": {key: msgspec.json.encode(contents).decode()},
    }
    # Owned by the pod, it goes when the node or the release does.
    if (name := os.environ.get("POD_NAME")) and (uid := os.environ.get("POD_UID")):
        metadata["ownerReferences"] = [{"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid}]
    spec = {
        "holderIdentity": holder,
        "leaseDurationSeconds": int(STALE_SECONDS),
        "renewTime": taken.strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
    }
    return {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec}


def check_namespace(option: str, name: str) -> None:
    if not re.fullmatch("[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", name):
        raise ConfigError(f"{option}: {name[:80]!r} is not the name of a namespace")
