"""Reading a logical volume from its sections of LVM's metadata text.

Only ordinary linear, striped, RAID and thin volumes are understood. A pattern must match a whole section, so
any flag or field that is not known here means that there is no answer.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from csi_driver.capacity import Leg, Run
from csi_driver.lvm.model import LogicalVolume, VolumeGroup, device_name

_TAGS = re.compile(r"\ntags = \[(.*)\]")
_TRANSACTION = re.compile(r'(\ntype = "thin-pool"\nmetadata = .*\npool = .*)\ntransaction_id = \d+')
_CREATED = re.compile(r"\ncreation_time = (\d+)")
_STRIPE = re.compile(r'"(pv\d+)", (\d+)')
_NOT_SYNCED = ', "NOTSYNCED"'
_NOT_AT_BOOT = re.compile('"(?:ACTIVATION_SKIP|NOAUTOACTIVATE)"')
_KNOWN_FLAGS = re.compile(rf"\nflags = \[(?:{_NOT_AT_BOOT.pattern}(?:, )?)*\]")
_SEGMENT = r"\n\nsegment\d+ \{\nstart_extent = \d+\nextent_count = (\d+)\n\ntype = "
_STRIPES = re.compile(
    _SEGMENT + r'"striped"\nstripe_count = \d+\n(?:stripe_size = \d+\n)?'
    r'\nstripes = \[\n((?:"pv\d+", \d+,?\n)+)\]\n\}'
)


def _section(segments: str, visible: bool = True) -> re.Pattern[str]:
    status = '"READ", "WRITE"' + f', "VISIBLE"(?:{_NOT_SYNCED})?' * visible
    return re.compile(
        rf'\n\S+ \{{\nid = "[\w-]+"\nstatus = \[{status}\]{_KNOWN_FLAGS.pattern}'
        r"(?:\n(?:tags|creation_time|creation_host|allocation_policy|segment_count) = .*)+" + segments
    )


_PLAIN = _section(f"(?:{_STRIPES.pattern})+")
_RAID_PART = _section(f"(?:{_STRIPES.pattern})+", visible=False)
_RAID = _section(
    _SEGMENT + r'"(raid(?:1|5|6|10))"\ndevice_count = (\d+)\n'
    r"(?:(?:data_copies|region_size|stripe_size|min_recovery_rate) = \d+\n)+(?:max_recovery_rate = (\d+)\n)?"
    r"\nraids = \[\n([^\]]+)\]\n\}"
)
_THIN = _section(
    _SEGMENT + r'"thin"\nthin_pool = "(.+)"\ntransaction_id = \d+\ndevice_id = \d+\n(?:origin = "(.+)"\n)?\}'
)


def tags_of(section: str) -> frozenset[str]:
    line = _TAGS.search(section)
    return frozenset(line[1].split('"')[1::2] if line else ())


def autoactivates(section: str) -> bool:
    return not _NOT_AT_BOOT.search(section)


def skips_sync(section: str) -> bool:
    return _NOT_SYNCED in section and '\ntype = "raid' in section


def layout_of(section: str) -> str:
    """All of it but its tags and flags, and the counter that a pool raises for each volume that comes
    or goes."""
    return _TRANSACTION.sub(r"\1", _TAGS.sub("", _KNOWN_FLAGS.sub("", section.replace(_NOT_SYNCED, ""))))


class Parser:
    def __init__(self, vg: VolumeGroup, disks: Mapping[str, str], activation: bool) -> None:
        """`disks` gives the UUID for each of the text's own names for a disk, such as `pv0`."""
        self._vg, self._disks, self._activation = vg, disks, activation

    def volume(self, name: str, sections: Mapping[str, str]) -> LogicalVolume | None:
        """`sections` are by name. They must be the volume's own and those of all its parts, and no other."""
        own, parts = sections.get(name, ""), {key: text for key, text in sections.items() if key != name}
        if raid := _RAID.fullmatch(own):
            return self._raid(name, raid, parts)
        if parts:
            return None
        if _PLAIN.fullmatch(own):
            legs = self._stripes(own)
            extents = sum(run.length for leg in legs for run in leg)
            is_linear = len(_STRIPE.findall(_STRIPES.findall(own)[0][1])) == 1
            return self._basic(name, own, extents, "linear" if is_linear else "striped", legs)
        if (thin := _THIN.fullmatch(own)) and (pool := self._vg.volumes.get(thin[2])):
            lv = self._basic(name, own, int(thin[1]), "thin", ())
            return replace(lv, pool=pool.name, origin=thin[3] or "", zeroes_new_blocks=pool.zeroes_new_blocks)
        return None

    def _raid(self, name: str, section: re.Match[str], parts: Mapping[str, str]) -> LogicalVolume | None:
        extents, segment_type, count, rate_kib, listed = section.groups()
        pairs = [(f"{name}_rmeta_{leg}", f"{name}_rimage_{leg}") for leg in range(int(count))]
        names = [part for pair in pairs for part in pair]
        if listed.split('"')[1::2] != names or parts.keys() != set(names):
            return None
        if not all(map(_RAID_PART.fullmatch, parts.values())):
            return None
        runs = {part: sum(self._stripes(text), ()) for part, text in parts.items()}
        legs = tuple(runs[metadata] + runs[image] for metadata, image in pairs)
        return replace(
            self._basic(name, section[0], int(extents), segment_type, legs),
            inner_runs=tuple(run for part in sorted(runs) for run in runs[part]),
            sync_rate=int(rate_kib or 0) << 10,
            skips_sync=skips_sync(section[0]),
        )

    def _stripes(self, section: str) -> tuple[Leg, ...]:
        legs: defaultdict[int, Leg] = defaultdict(tuple)
        for extents, listed in _STRIPES.findall(section):
            stripes = _STRIPE.findall(listed)
            for leg, (disk, start) in enumerate(stripes):
                legs[leg] += (Run(self._disks[disk], int(start), int(extents) // len(stripes)),)
        return tuple(legs.values())

    def _basic(
        self, name: str, section: str, extents: int, segment_type: str, legs: tuple[Leg, ...]
    ) -> LogicalVolume:
        vg, created = self._vg, _CREATED.search(section)
        return LogicalVolume(
            scope=vg.scope,
            group=vg.name,
            name=name,
            device_uuid="LVM-" + (vg.uuid + section.split('"')[1]).replace("-", ""),
            device_path=Path("/dev/mapper", device_name(vg.name, name)),
            tags=tags_of(section),
            size_bytes=extents * vg.extent_bytes,
            segment_type=segment_type,
            legs=legs,
            active=False if self._activation else None,
            created=int(created[1]) if created else 0,
            autoactivates=autoactivates(section),
        )
