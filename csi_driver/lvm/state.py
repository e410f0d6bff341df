"""A volume group as one report showed it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from csi_driver.capacity.extents import Held, Leg, Run

# The paths of the only disks that LVM is to read. Empty, as it is unless some disk hangs, for all.
Scope = tuple[str, ...]


@dataclass(frozen=True)
class Disk:
    # What `Run.disk` holds. Unlike the path, it lasts over a reboot.
    uuid: str
    path: str
    tags: frozenset[str]
    allocatable: bool
    missing: bool
    free: tuple[Run, ...]
    extents: int = 0
    # Of the device, with LVM's own label and metadata. Zero while it is missing.
    size_bytes: int = 0

    @property
    def name(self) -> str:
        """For people. A missing disk has no path."""
        return self.path if self.path.startswith("/") else self.uuid


@dataclass(frozen=True)
class LogicalVolume:
    scope: Scope
    group: str
    name: str
    # As device-mapper has it: the group's UUID and the volume's.
    device_uuid: str
    device_path: Path
    tags: frozenset[str]
    size_bytes: int
    segment_type: str
    # Empty for a thin volume or pool.
    legs: tuple[Leg, ...]
    pool: str
    origin: str
    # This and the next four are as of the last report, which can be old. None without device-mapper.
    active: bool | None
    is_open: bool
    is_suspended: bool
    health: str
    sync_percent: float | None
    data_percent: float | None
    metadata_percent: float | None
    zeroes_new_blocks: bool
    # The extents of its hidden parts, which is all that a thin pool has.
    inner_runs: tuple[Run, ...] = ()
    writable: bool = True

    @property
    def full_name(self) -> str:
        return f"{self.group}/{self.name}"

    @property
    def is_thin(self) -> bool:
        return self.segment_type == "thin"

    @property
    def is_thin_pool(self) -> bool:
        return self.segment_type == "thin-pool"

    @property
    def is_partial(self) -> bool:
        """Whether some of it is on a missing disk."""
        return self.health == "partial"

    @property
    def runs(self) -> list[Run]:
        return self.held.runs

    @cached_property
    def held(self) -> Held:
        return Held(self.size_bytes, self.legs)


@dataclass(frozen=True)
class VolumeGroup:
    scope: Scope
    name: str
    uuid: str
    # Rises with every change to the metadata.
    sequence: int
    tags: frozenset[str]
    extent_bytes: int
    metadata_free_bytes: int
    # Zero for no limit.
    max_volumes: int
    writable: bool
    disks: dict[str, Disk]
    # Those that `lvs` lists without `--all`, by name.
    volumes: dict[str, LogicalVolume]

    @property
    def missing_disks(self) -> list[str]:
        return [disk.uuid for disk in self.disks.values() if disk.missing]

    def disks_under(self, lv: LogicalVolume) -> frozenset[str]:
        """A thin volume may be anywhere in its pool."""
        holder = self.volumes.get(lv.pool, lv) if lv.is_thin else lv
        return frozenset(run.disk for run in (*holder.runs, *holder.inner_runs))
