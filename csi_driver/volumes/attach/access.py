"""The way in which a caller wants to use a volume."""

from collections.abc import Iterable
from dataclasses import dataclass

from csi_driver.host.filesystems import DEFAULT_FILESYSTEM, FILESYSTEMS
from csi_driver.metadata import RAW, Record


@dataclass(frozen=True)
class Access:
    # RAW, a filesystem's name, or None for a filesystem of the driver's choice.
    kind: str | None
    options: tuple[str, ...] = ()
    read_only: bool = False
    # Only one workload may have the volume at a time.
    exclusive: bool = False

    def resolved(self, record: Record | None) -> str:
        """Where no filesystem is named: the one that is there, or that the volume was made for."""
        known = [record.content, *record.access.split("+")] if record else []
        return self.kind or next((name for name in known if name in FILESYSTEMS), DEFAULT_FILESYSTEM)


def min_bytes(kinds: Iterable[str]) -> int:
    return max((FILESYSTEMS[kind].min_bytes for kind in kinds if kind != RAW), default=1)


def mismatch(kind: str, record: Record, size_bytes: int) -> str | None:
    """Why a volume with this record and size cannot be used as `kind`."""
    if kind != RAW and record.content in FILESYSTEMS and record.content != kind:
        return f"{record.id} holds {record.content}, not {kind}"
    if size_bytes < min_bytes([kind]):
        return f"{kind} needs {min_bytes([kind])} bytes, and {record.id} has {size_bytes}"
    return None
