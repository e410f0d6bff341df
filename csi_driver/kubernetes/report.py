"""What a node tells the extender, in an annotation of a Lease. Later versions only add fields."""

import re
from typing import Annotated

import msgspec

from csi_driver import DRIVER_NAME
from csi_driver.errors import ConfigError

# The Lease's annotation, and the label by which the extender finds it.
KEY = f"{DRIVER_NAME}/report"
RENEW_SECONDS = 30.0
# It allows for a driver's restart, and for clocks that disagree a little.
STALE_SECONDS = 120.0
# An object's annotations may hold 256 KiB.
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

    @property
    def is_cut(self) -> bool:
        return len(self.volumes) < self.count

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


def check_namespace(option: str, name: str) -> None:
    if not re.fullmatch("[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", name):
        raise ConfigError(f"{option}: {name[:80]!r} is not the name of a namespace")
