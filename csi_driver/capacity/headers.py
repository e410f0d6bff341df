"""The room that encrypted volumes take for their headers, beside what their users get."""

from collections.abc import Sequence

from csi_driver.capacity.figures import round_up
from csi_driver.config import StorageClass

# Where the data begins in every encrypted volume, so that it can be copied to any layout as it is.
HEADER_BYTES = 4 << 20


def header_bytes(step: int) -> int:
    """What a logical volume has beyond the size that was granted."""
    return round_up(HEADER_BYTES, step)


def set_aside(settings: StorageClass, step: int, headers: Sequence[int]) -> int:
    """The bytes for each volume slot. `headers` are those of the class's volumes, which stay encrypted when
    the class no longer is, and whose snapshots are too."""
    return header_bytes(step) if settings.encrypted or any(headers) else 0


def for_new_volumes(settings: StorageClass, step: int) -> int:
    return header_bytes(step) if settings.encrypted and step else 0
