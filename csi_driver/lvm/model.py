"""A volume group as one report showed it."""

import re
from collections.abc import Iterable, Set
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from csi_driver.capacity.extents import Held, Leg, Run, merged

# The paths of the only disks that LVM is to read. Empty, as it is unless some disk hangs, for all.
Scope = tuple[str, ...]
SNAPSHOT_CHUNK_BYTES = 64 << 10
# The segment types of a volume with a cache.
CACHES = ("cache", "writecache")
# The volume that keeps the other side of a move from being allocated. See `changes/extent_move.py`.
PLACEHOLDER, PLACEHOLDER_TAG = "headroom_move", "headroom.placeholder"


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
    # Where an absent disk was, if that is known.
    last_path: str = ""
    # Its logical sector size. Zero while it is absent.
    sector_bytes: int = 0
    # In bytes from the start of the device.
    first_extent_at: int = 0
    # Of a partition that is here, the kernel's name for its drive.
    drive: str = ""

    @property
    def is_here(self) -> bool:
        """A disk that returns stays `missing` if the group was changed meanwhile, until it is restored."""
        return self.path.startswith("/")

    @property
    def name(self) -> str:
        """For people. An absent disk has no path."""
        return self.path if self.is_here else self.uuid

    @property
    def description(self) -> str:
        if self.is_here:
            return self.path
        return f"with UUID {self.uuid}" + (f" (last seen as {self.last_path})" if self.last_path else "")


@dataclass(frozen=True)
class Part:
    """What has one level of redundancy: a plain or RAID volume, a pool's data or metadata, or a cache."""

    name: str
    segment_type: str
    # One that has no extents is vacant: its disk was given up.
    legs: tuple[Leg, ...]
    # The ceiling on a RAID array's syncs, in bytes a second. Zero for none.
    sync_rate: int = 0
    # After a repair that was cut off: the legs that are named for another place, each with that number.
    misnamed: tuple[tuple[int, int], ...] = ()
    # It was made with no first sync. LVM then has the kernel skip the sync of every growth too.
    skips_sync: bool = False

    @property
    def is_raid(self) -> bool:
        return self.segment_type.startswith("raid")

    @property
    def has_parity(self) -> bool:
        return self.segment_type.startswith(("raid4", "raid5", "raid6"))

    @cached_property
    def disks(self) -> frozenset[str]:
        return frozenset(run.disk for leg in self.legs for run in leg)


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
    # This and the next four are as of the last report, which can be old. None without device-mapper.
    active: bool | None
    is_open: bool = False
    is_suspended: bool = False
    health: str = ""
    sync_percent: float | None = None
    data_percent: float | None = None
    metadata_percent: float | None = None
    pool: str = ""
    origin: str = ""
    zeroes_new_blocks: bool = False
    # The extents of its hidden parts, which is all that a thin pool has.
    inner_runs: tuple[Run, ...] = ()
    writable: bool = True
    # Those of a thin pool or a cached volume.
    hidden_parts: tuple[Part, ...] = ()
    # Of a thin pool.
    chunk_bytes: int = 0
    # These three are as in `Part`.
    sync_rate: int = 0
    misnamed: tuple[tuple[int, int], ...] = ()
    skips_sync: bool = False
    # In seconds since 1970.
    created: int = 0
    # Whether the host may activate it at boot.
    autoactivates: bool = False

    @property
    def full_name(self) -> str:
        return f"{self.group}/{self.name}"

    @property
    def device_name(self) -> str:
        return self.device_path.name

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        return self.hidden_parts or (
            Part(self.name, self.segment_type, self.legs, self.sync_rate, self.misnamed, self.skips_sync),
        )

    @property
    def is_cached(self) -> bool:
        return self.segment_type in CACHES

    @property
    def is_classic_snapshot(self) -> bool:
        return bool(self.origin) and not self.is_thin

    @property
    def is_thin(self) -> bool:
        return self.segment_type == "thin"

    @property
    def is_thin_pool(self) -> bool:
        return self.segment_type == "thin-pool"

    @property
    def runs(self) -> list[Run]:
        return self.held.runs

    @cached_property
    def held(self) -> Held:
        return Held(self.size_bytes, self.legs)


@dataclass(frozen=True)
class Pvmove:
    """One that has not ended. Its volumes are given as lying on the source, and the target is not free."""

    name: str
    device_uuid: str
    # As those of version 0.2 are.
    atomic: bool
    source: Leg
    # Empty once it has chosen a side. That is then given as its source.
    target: Leg

    @property
    def has_chosen(self) -> bool:
        return not self.target and len(self.source) == 1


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
    # The extents of the hidden volume that LVM keeps for the repair of any pool's metadata.
    spare: tuple[Run, ...] = ()
    pvmoves: tuple[Pvmove, ...] = ()

    @property
    def missing_disks(self) -> list[str]:
        return [disk.uuid for disk in self.disks.values() if disk.missing]

    @property
    def shrunken_disks(self) -> list[str]:
        """Their devices end before their last extents. LVM only warns of that, and still allocates those."""
        return [
            uuid
            for uuid, disk in self.disks.items()
            if 0 < disk.size_bytes < disk.first_extent_at + disk.extents * self.extent_bytes
        ]

    def on_drives_of(self, disks: Set[str]) -> set[str]:
        """These disks, and the partitions that would fail with them."""
        drives = {self.disks[uuid].drive for uuid in disks if uuid in self.disks} - {""}
        return {*disks, *(uuid for uuid, disk in self.disks.items() if disk.drive in drives)}

    @property
    def placeholder(self) -> LogicalVolume | None:
        lv = self.volumes.get(PLACEHOLDER)
        return lv if lv and PLACEHOLDER_TAG in lv.tags else None

    @property
    def pvmove_remnants(self) -> list[LogicalVolume]:
        """What a pvmove leaves before its last commit. They have no extents."""
        empty = (lv for lv in self.volumes.values() if lv.segment_type == "error")
        return [lv for lv in empty if re.fullmatch(r"pvmove\d+(_mimage_\d+)?", lv.name)]

    def bytes_of(self, run: Run) -> range:
        """Where it lies on its disk."""
        first = self.disks[run.disk].first_extent_at
        return range(first + run.start * self.extent_bytes, first + run.end * self.extent_bytes)

    def unused_bytes(self, uuid: str, device_bytes: int) -> int:
        """The whole extents that a device of this size has beyond the disk's last one."""
        disk = self.disks[uuid]
        extents = (device_bytes - disk.first_extent_at) // self.extent_bytes
        return max(0, extents - disk.extents) * self.extent_bytes

    def without(self, gone: Iterable[LogicalVolume], spare: bool = False) -> "VolumeGroup":
        """As it would be with these volumes removed, and perhaps LVM's spare."""
        names = {lv.name: lv for lv in gone}
        runs = [run for lv in names.values() for run in (*lv.runs, *lv.inner_runs)]
        runs += self.spare if spare else ()
        disks = {
            uuid: replace(disk, free=merged({*disk.free, *(run for run in runs if run.disk == uuid)}))
            for uuid, disk in self.disks.items()
        }
        volumes = {name: lv for name, lv in self.volumes.items() if name not in names}
        return replace(self, disks=disks, volumes=volumes, spare=() if spare else self.spare)

    def holder_of(self, lv: LogicalVolume) -> LogicalVolume:
        """A thin volume may be anywhere in its pool. Any other holds its own data."""
        return self.volumes.get(lv.pool, lv) if lv.is_thin else lv

    def is_on_raid(self, lv: LogicalVolume) -> bool:
        return any(part.is_raid for part in self.holder_of(lv).parts)

    def disks_under(self, lv: LogicalVolume) -> frozenset[str]:
        holder = self.holder_of(lv)
        return frozenset(run.disk for run in (*holder.runs, *holder.inner_runs))

    def ranges(self, runs: Iterable[Run]) -> list[str]:
        """As LVM's commands take them: `/dev/sdb:0-9:20-29` for each disk."""
        ranges: dict[str, str] = {}
        for run in runs:
            before = ranges.get(run.disk, escaped(self.disks[run.disk].path))
            ranges[run.disk] = f"{before}:{run.start}-{run.end - 1}"
        return list(ranges.values())

    def describe(self, disks: Iterable[str]) -> str:
        """As in `the disk /dev/sdb`."""
        each = sorted(self.disks[uuid].description for uuid in disks)
        return f"the disk{'s' * (len(each) > 1)} {' and '.join(each)}"


def escaped(path: str) -> str:
    return re.sub("[:@]", r"\\\g<0>", path)


def device_name(group: str, volume: str) -> str:
    """What LVM calls a volume in device-mapper."""
    return "-".join(part.replace("-", "--") for part in (group, volume))


def snapshot_bytes_for(origin_bytes: int) -> int:
    """The size at which a classic snapshot cannot overflow: every chunk, 16 bytes for each, and a header."""
    chunks = -(-origin_bytes // SNAPSHOT_CHUNK_BYTES)
    return (chunks + chunks // (SNAPSHOT_CHUNK_BYTES // 16) + 2) * SNAPSHOT_CHUNK_BYTES
