"""Reading a whole volume group with one command."""

import json
import re
from collections import defaultdict
from pathlib import Path

from csi_driver.capacity.extents import Leg, Run, merged, section
from csi_driver.errors import ProgramFailed
from csi_driver.host import blocks, devices
from csi_driver.lvm import hidden
from csi_driver.lvm.model import CACHES, Disk, LogicalVolume, Part, Pvmove, Scope, VolumeGroup
from csi_driver.lvm.runner import lvm

Row = dict[str, str]

_FIELDS = {
    "vg": "vg_name,vg_uuid,vg_seqno,vg_tags,vg_extent_size,vg_mda_free,max_lv,vg_attr,vg_systemid",
    "pv": "pv_uuid,pv_name,pv_tags,pv_allocatable,pv_missing,pv_pe_count,dev_size,pe_start",
    "lv": "lv_name,lv_uuid,lv_tags,lv_size,lv_role,lv_parent,lv_dm_path,pool_lv,origin,lv_active_locally,"
    "lv_device_open,lv_suspended,lv_health_status,sync_percent,data_percent,metadata_percent,"
    "lv_permissions,raid_max_recovery_rate,lv_time,lv_autoactivation,lv_skip_activation,"
    "lv_initial_image_sync",
    "pvseg": "pv_uuid,lv_uuid,pvseg_start,pvseg_size",
    "seg": "lv_uuid,segtype,seg_start_pe,seg_pe_ranges,zero,chunk_size",
}
RAID_PART = re.compile(r"(.+)_r(meta|image)_(\d+)")
_RANGE = re.compile(r"(\S.*?):(\d+)-(\d+)(?: |$)")
_IMAGE = re.compile(r"_rimage_(\d+):")
_PVMOVE = re.compile(r"pvmove\d+")


def read_group(name: str, scope: Scope = (), foreign: bool = False) -> VolumeGroup | None:
    """None if LVM finds no such group. A `foreign` one may have another host's system ID."""
    fields = [word for section, names in _FIELDS.items() for word in ("--configreport", section, "-o", names)]
    shape = ("--all", "--reportformat=json", "--units=b", "--nosuffix", "--binary", *["--foreign"] * foreign)
    try:
        output = lvm(scope, "fullreport", name, *shape, *fields, overrides='report{time_format="%s"}')
    except ProgramFailed as error:
        if re.search(f'Volume group "?{re.escape(name)}"? (not found|is exported)', error.stderr):
            return None
        raise
    (report,) = json.loads(output)["report"]
    return _Report(report, scope).group()


class _Report:
    def __init__(self, sections: dict[str, list[Row]], scope: Scope) -> None:
        self.scope = scope
        self.sections = sections
        (self.vg,) = sections["vg"]
        self.paths = {row["pv_uuid"]: row["pv_name"] for row in sections["pv"]}
        # By volume UUID. Free runs are under the empty one.
        self.runs: defaultdict[str, list[Run]] = defaultdict(list)
        for row in sections["pvseg"]:
            self.runs[row["lv_uuid"]].append(
                Run(row["pv_uuid"], int(row["pvseg_start"]), int(row["pvseg_size"]))
            )
        self.segments: defaultdict[str, list[Row]] = defaultdict(list)
        for row in sorted(sections["seg"], key=lambda row: int(row["seg_start_pe"])):
            self.segments[row["lv_uuid"]].append(row)
        self.raid_parts: defaultdict[str, list[tuple[int, bool, str]]] = defaultdict(list)
        self.children: defaultdict[str, list[Row]] = defaultdict(list)
        # LVM gives the parts of a cached volume no parent, but names them as its origin and its pool.
        cached = [row for row in sections["lv"] if self._is_cached(row)]
        parents = {row[field]: row["lv_name"] for row in cached for field in ("origin", "pool_lv")}
        for row in sections["lv"]:
            row["lv_parent"] = parents.get(row["lv_name"], row["lv_parent"])
            self.children[row["lv_parent"]].append(row)
            if part := RAID_PART.fullmatch(row["lv_name"]):
                self.raid_parts[part[1]].append((int(part[3]), part[2] == "image", row["lv_uuid"]))
        self.pvmoves: dict[str, Pvmove] = {}
        for row in sections["lv"]:
            # Cut off at its very end, a pvmove leaves a plain volume of that name, which has no extents.
            if _PVMOVE.fullmatch(name := row["lv_name"]) and "pvmove" in row["lv_role"]:
                # With --atomic, each side is a volume of its own.
                images = sorted(self.children[name], key=lambda image: image["lv_name"])
                sides = [self._runs(image["lv_uuid"]) for image in images] or self._stripes(row["lv_uuid"])
                self.pvmoves[name] = Pvmove(name, self._device_uuid(row), bool(images), *(*sides, (), ())[:2])

    def _device_uuid(self, row: Row) -> str:
        return "LVM-" + (self.vg["vg_uuid"] + row["lv_uuid"]).replace("-", "")

    def _is_cached(self, row: Row) -> bool:
        return any(segment["segtype"] in CACHES for segment in self.segments[row["lv_uuid"]])

    def group(self) -> VolumeGroup:
        vg = self.vg
        disks = {
            row["pv_uuid"]: Disk(
                uuid=row["pv_uuid"],
                path=row["pv_name"],
                tags=_tags(row["pv_tags"]),
                allocatable=row["pv_allocatable"] == "1",
                missing=row["pv_missing"] == "1",
                free=merged(run for run in self.runs[""] if run.disk == row["pv_uuid"]),
                extents=int(row["pv_pe_count"]),
                size_bytes=int(row["dev_size"] or 0),
                sector_bytes=_sector_bytes(row["pv_name"]),
                first_extent_at=int(row["pe_start"] or 0),
                drive=devices.drive_of(row["pv_name"]),
            )
            for row in self.sections["pv"]
        }
        # A RAID volume's metadata bears the volume's first tags, and is public while LVM creates it.
        top = (
            row for row in self.sections["lv"] if not row["lv_parent"] and row["lv_name"] not in self.pvmoves
        )
        public = (row for row in top if not RAID_PART.fullmatch(row["lv_name"]))
        spares = (row["lv_uuid"] for row in self.sections["lv"] if "spare" in row["lv_role"])
        permission, exported = vg["vg_attr"][0], vg["vg_attr"][2]
        return VolumeGroup(
            scope=self.scope,
            name=vg["vg_name"],
            uuid=vg["vg_uuid"],
            sequence=int(vg["vg_seqno"]),
            tags=_tags(vg["vg_tags"]),
            extent_bytes=int(vg["vg_extent_size"]),
            metadata_free_bytes=int(vg["vg_mda_free"]),
            max_volumes=int(vg["max_lv"]),
            # LVM reports another host's group while it has active volumes, but refuses to change it.
            writable=permission == "w" and exported != "x" and hidden.is_own(vg["vg_systemid"]),
            disks=disks,
            volumes={row["lv_name"]: self._volume(row) for row in public if "spare" not in row["lv_role"]},
            spare=merged(run for uuid in spares for run in self._runs(uuid)),
            pvmoves=tuple(self.pvmoves.values()),
        )

    def _volume(self, row: Row) -> LogicalVolume:
        segment = self.segments[row["lv_uuid"]][0]
        cached = self._is_cached(row)
        return LogicalVolume(
            scope=self.scope,
            group=self.vg["vg_name"],
            name=row["lv_name"],
            device_uuid=self._device_uuid(row),
            device_path=Path("/dev/mapper", Path(row["lv_dm_path"]).name),
            tags=_tags(row["lv_tags"]),
            size_bytes=int(row["lv_size"]),
            segment_type=segment["segtype"],
            legs=self._raid_legs(row) or self._stripes(row["lv_uuid"]),
            pool="" if cached else row["pool_lv"],
            origin="" if cached else row["origin"],
            active={"1": True, "0": False}.get(row["lv_active_locally"]),
            is_open=row["lv_device_open"] == "1",
            is_suspended=self._is_suspended(row),
            health=row["lv_health_status"],
            sync_percent=_percent(row["sync_percent"]),
            data_percent=_percent(row["data_percent"]),
            metadata_percent=_percent(row["metadata_percent"]),
            zeroes_new_blocks=segment["zero"] == "1",
            inner_runs=self._inner_runs(row["lv_name"]),
            writable=row["lv_permissions"] != "read-only",
            hidden_parts=self._hidden_parts(row["lv_name"]),
            chunk_bytes=int(segment["chunk_size"]) if segment["segtype"] == "thin-pool" else 0,
            sync_rate=_sync_rate(row),
            misnamed=self._misnamed(row),
            skips_sync=_skips_sync(row, segment["segtype"]),
            created=int(row["lv_time"] or 0),
            autoactivates=row["lv_autoactivation"] == "1" and row["lv_skip_activation"] != "1",
        )

    def _is_suspended(self, row: Row) -> bool:
        return row["lv_suspended"] == "1" or any(
            map(self._is_suspended, self.children.get(row["lv_name"], ()))
        )

    def _hidden_parts(self, name: str) -> tuple[Part, ...]:
        parts: list[Part] = []
        for row in () if name in self.raid_parts else self.children.get(name, ()):
            child, uuid = row["lv_name"], row["lv_uuid"]
            legs = self._raid_legs(row) or self._stripes(uuid)
            kind = self.segments[uuid][0]["segtype"]
            parts += self._hidden_parts(child) or [
                Part(child, kind, legs, _sync_rate(row), self._misnamed(row), _skips_sync(row, kind))
            ]
        return tuple(parts)

    def _inner_runs(self, name: str) -> tuple[Run, ...]:
        return tuple(
            run
            for part in self.children.get(name, ())
            for run in (*self._runs(part["lv_uuid"]), *self._inner_runs(part["lv_name"]))
        )

    def _raid_legs(self, row: Row) -> tuple[Leg, ...]:
        """In the kernel's order."""
        places = {number: place for place, number in self._misnamed(row)}
        legs: defaultdict[int, Leg] = defaultdict(tuple)
        for number, _, uuid in sorted(self.raid_parts.get(row["lv_name"], ())):
            legs[places.get(number, number)] += self._runs(uuid)
        return tuple(legs[place] for place in sorted(legs))

    def _misnamed(self, row: Row) -> tuple[tuple[int, int], ...]:
        numbers = [int(each) for each in _IMAGE.findall(self.segments[row["lv_uuid"]][0]["seg_pe_ranges"])]
        return tuple((place, number) for place, number in enumerate(numbers) if number >= len(numbers))

    def _runs(self, uuid: str) -> tuple[Run, ...]:
        return tuple(run for stripe in self._stripes(uuid) for run in stripe)

    def _stripes(self, uuid: str) -> tuple[Leg, ...]:
        """Segments give the order but name disks by path, which all missing disks share."""
        unplaced: defaultdict[tuple[str, int], list[Run]] = defaultdict(list)
        for run in self.runs.get(uuid, ()):
            unplaced[self.paths[run.disk], run.start].append(run)
        stripes: defaultdict[int, Leg] = defaultdict(tuple)
        for segment in self.segments[uuid]:
            for stripe, (path, start, last) in enumerate(_RANGE.findall(segment["seg_pe_ranges"])):
                if runs := unplaced.get((path, int(start))):
                    stripes[stripe] += (runs.pop(),)
                elif path in self.pvmoves:  # Else the range is of another volume, as in a pool.
                    stripes[stripe] += section(self.pvmoves[path].source, int(start), int(last) + 1)
        return tuple(stripes[stripe] for stripe in sorted(stripes))


def _tags(text: str) -> frozenset[str]:
    return frozenset(text.split(",")) - {""}


def _sector_bytes(path: str) -> int:
    try:
        return blocks.sector_bytes(Path(path))
    except OSError:  # It is missing.
        return 0


def _sync_rate(row: Row) -> int:
    return max(0, int(row["raid_max_recovery_rate"] or 0)) << 10


def _skips_sync(row: Row, segment_type: str) -> bool:
    return segment_type.startswith("raid") and row["lv_initial_image_sync"] == "0"


def _percent(text: str) -> float | None:
    return float(text) if text else None
