"""What a node tells the extender, in an annotation of a Lease. Later versions only add fields."""

import msgspec

from csi_driver import DRIVER_NAME

# The Lease's annotation, and the label by which the extender finds it.
KEY = f"{DRIVER_NAME}/report"
RENEW_SECONDS = 30.0
# It allows for a driver's restart, and for clocks that disagree a little.
STALE_SECONDS = 120.0
# An object's annotations may hold 256 KiB.
MAX_LISTED = 2500
MAX_NAME_CHARS = 48


class Listed(msgspec.Struct, frozen=True, array_like=True, gc=False):
    lv_name: str
    # The CSI name, which tells the claim or snapshot that it is for before the API has its ID.
    name: str
    size_bytes: int


class ClassReport(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """Sizes are in bytes. The figures and the list are of one moment."""

    total: int = 0
    available: int = 0
    step: int = 0
    obstacle: str | None = None
    max_volumes: int = 0
    count: int = 0
    volumes: tuple[Listed, ...] = ()
    # The other classes that draw on the same disks or thin pool.
    shares_with: tuple[str, ...] = ()
    legs: int = 1
    data_legs: int = 1
    # For one volume, on all of its legs.
    metadata_bytes: int = 0
    # What is available under the required hints of each StorageClass that has some.
    hinted: dict[str, int] = {}

    def raw_bytes(self, size_bytes: int, volumes: int) -> int:
        """What so many volumes of this size in all take from the disks."""
        return size_bytes * self.legs // self.data_legs + volumes * self.metadata_bytes


class Report(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    node: str
    default_class: str
    classes: dict[str, ClassReport]
    location: str = ""
