"""Which disks a group takes, why it takes no others, and how large their metadata areas are made, which LVM
cannot enlarge later. These functions are pure."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from csi_driver.capacity import Run, layout_of
from csi_driver.capacity.figures import round_up
from csi_driver.classes import capacity_of
from csi_driver.classes.disks import is_redundant
from csi_driver.config import StorageClass
from csi_driver.disks.discovery import blank
from csi_driver.disks.discovery.blank import Match
from csi_driver.lvm import Disk, VolumeGroup, advice
from csi_driver.lvm.hidden import Accepted, SeenDisk
from csi_driver.metadata import group_tags
from csi_driver.metadata.volume_tags import MAX_RECORD_BYTES
from csi_driver.node import Classes, Inventory, Projection
from csi_driver.node.record import Known

DEFAULT_EXTENT_BYTES = 4 << 20
# A RAID leg needs one for its metadata and one for its data.
MIN_EXTENTS = 2
_DISK_TEXT = 512
MIB = 1 << 20
# What comes before the area on a disk.
LABEL_BYTES = 4096
MAX_HEAD_BYTES = 128 * MIB
# Where it costs under a thousandth of the disk, there is room to raise maxVolumes later.
_AMPLE_HEAD_BYTES = 16 * MIB
# Extents begin at a multiple of this, which suits every sector size.
_BLOCK_BYTES = 4096
# LVM's smallest area, after a page of 64 KiB.
_LEAST_HEAD_BYTES = 128 << 10

# Upper bounds on LVM's metadata text, in bytes: of a logical volume, and of four segments of one leg.
_LV_TEXT = 600
_LEG_TEXT = 1040
# Of the group and its disks, and of a class's pool, leg assignment and temporary snapshots.
_GROUP_TEXT = 64 << 10
_CLASS_TEXT = 32 << 10


class Obstacle(NamedTuple):
    """Why the group takes no disk at all."""

    message: str
    advice: str


@dataclass(frozen=True)
class Answers:
    """What LVM says, which takes a scan of all disks."""

    # The devices that its settings let it use, by number.
    accepted: Mapping[int, Accepted]
    # Whether it goes by a devices file, which gets each disk that is taken, and not by its filters.
    lists_devices: bool = False
    # The disks of any group of this name, with those settings set aside. Asked only for an absent group.
    sightings: tuple[SeenDisk, ...] = ()


@dataclass(frozen=True)
class Survey:
    name: str
    classes: Classes
    matches: tuple[Match, ...]
    known: Known = field(default_factory=Known)
    # None if it is not on this node.
    vg: VolumeGroup | None = None
    # Those of the group's disks.
    sector_sizes: frozenset[int] = frozenset()
    # What was met on the host, such as a trace of the group while it is absent.
    obstacles: tuple[Obstacle, ...] = ()
    # None if LVM was not asked.
    answers: Answers | None = None
    # The UUID of the disk that one of these is to replace.
    replacing: str = ""
    # Whether the group is ephemeral, and one that was here before the boot is to be given up.
    renews: bool = False
    projection: Callable[[Inventory], Projection | None] = lambda _: None

    @property
    def purpose(self) -> str:
        """What the label of a replacement is made for. See `labels`."""
        return f"{self.vg and self.vg.uuid}/{self.replacing}"

    @property
    def own_labels(self) -> Collection[str]:
        if not self.replacing:
            return self.known.labels
        return [
            match.label for match in self.matches if match.label and blank.is_for(match.label, self.purpose)
        ]


class NewDisk(NamedTuple):
    match: Match
    # For LVM's label and the metadata area.
    head_bytes: int

    def as_disk(self, uuid: str, vg: VolumeGroup) -> Disk:
        size = self.match.device.size_bytes
        extents = (size - self.head_bytes) // vg.extent_bytes
        device, free = self.match.device, (Run(uuid, 0, extents),)
        disk = Disk(uuid, device.path, frozenset(), True, False, free, extents, size)
        return replace(disk, sector_bytes=device.sector_bytes, drive=device.drive)


@dataclass(frozen=True)
class Selection:
    survey: Survey
    refused: dict[Match, str]
    # Nothing speaks against these disks themselves. They wait while there is an obstacle.
    fit: tuple[NewDisk, ...]
    obstacle: Obstacle | None

    @property
    def due(self) -> tuple[NewDisk, ...]:
        return self.fit if self.survey.answers and not self.obstacle else ()

    @property
    def absence(self) -> Obstacle:
        """Why the group is not here, if it is not."""
        if self.obstacle:
            return self.obstacle
        if self.fit:
            message = f"the driver has yet to make it of {_paths([each.match for each in self.fit])}"
            return Obstacle(message, "Start `headroom serve`. If it runs, its log says why.")
        if self.refused:
            (first, reason), more = next(iter(self.refused.items())), len(self.refused) - 1
            message = f"no disk that matches can be taken ({first.device.path}: {reason}"
            message += f"; and {more} more)" if more else ")"
            return Obstacle(message, f"See `headroom disks`. {advice.FOR_USED_DISK}")
        return Obstacle("no disk matches", f"Add a disk, or correct volumeGroups.{self.survey.name}.disks.")


def plan(survey: Survey) -> Selection:
    refused: dict[Match, str] = {}
    fit: list[NewDisk] = []
    for match in survey.matches:
        new_disk = NewDisk(match, _head_bytes(survey, match))
        if (
            reason := _former(survey, match)
            or blank.refusal(match, survey.own_labels)
            or _misfit(survey, new_disk)
        ):
            refused[match] = reason
        else:
            fit.append(new_disk)
    allowed = survey.sector_sizes if survey.vg else _commonest_sector_size(fit)
    taken: list[NewDisk] = []
    for new_disk in fit:
        if (sector := new_disk.match.device.sector_bytes) not in allowed and allowed:
            reason = f"its sectors have {sector} bytes, and the group's have {min(allowed)}"
        else:
            reason = _shared_drive(survey, taken, new_disk) or _lowered_figure(survey, taken, new_disk)
        if reason:
            refused[new_disk.match] = reason
        else:
            taken.append(new_disk)
    return Selection(survey, refused, tuple(taken), next(_obstacles(survey, len(taken)), None))


def _head_bytes(survey: Survey, match: Match) -> int:
    seen = survey.answers.accepted.get(match.device.number) if survey.answers else None
    if match.label and seen and seen.first_extent_at:  # It keeps the label that it has.
        return seen.first_extent_at
    size, area = match.device.size_bytes, _present_area(survey)
    if survey.replacing and survey.vg:
        return replacement_head_bytes(survey.vg, survey.vg.disks.get(survey.replacing), size, area)
    return head_bytes(survey.classes.values(), size, area)


def _former(survey: Survey, match: Match) -> str | None:
    former = group_tags.of(survey.vg).former.get(match.label) if survey.vg else None
    return former.description if former else None


def _paths(matches: list[Match]) -> str:
    return ", ".join(match.device.path for match in matches)


def _members(survey: Survey) -> list[Accepted]:
    accepted = survey.answers.accepted.values() if survey.answers else ()
    return [each for each in accepted if survey.vg and each.uuid in survey.vg.disks]


def _present_area(survey: Survey) -> int:
    return min((each.area_bytes for each in _members(survey) if each.area_bytes), default=0)


def _misfit(survey: Survey, new_disk: NewDisk) -> str | None:
    match, device = new_disk.match, new_disk.match.device
    least = new_disk.head_bytes + MIN_EXTENTS * (
        survey.vg.extent_bytes if survey.vg else DEFAULT_EXTENT_BYTES
    )
    if device.size_bytes < least:
        return f"it is too small: the metadata area and {MIN_EXTENTS} extents take {least} bytes"
    if twins := [other for other in survey.matches if match.label == other.label != "" and other != match]:
        return f"it is the same disk as {_paths(twins)}"
    if survey.answers is None:
        return None
    seen = survey.answers.accepted.get(device.number)
    if seen is None and survey.answers.lists_devices:
        return None
    if seen is None:
        return "LVM may not use it: a filter in lvm.conf, or another of its devices/ settings, excludes it"
    if seen.in_use:
        return "its LVM label says that it is in a group"
    return None if seen.uuid == match.label else "LVM finds another label on it"


def _commonest_sector_size(fit: list[NewDisk]) -> frozenset[int]:
    """That of the most space, and of two equal ones the smaller."""
    space: Counter[int] = Counter()
    for device in sorted((each.match.device for each in fit), key=lambda device: device.sector_bytes):
        space[device.sector_bytes] += device.size_bytes
    return frozenset(size for size, _ in space.most_common(1))


def _shared_drive(survey: Survey, taken: list[NewDisk], new_disk: NewDisk) -> str | None:
    """A redundant class could not use both. Of the candidates for a replacement, only one is taken."""
    drive, vg = new_disk.match.device.drive, survey.vg
    others = [disk.drive for uuid, disk in (vg.disks if vg else {}).items() if uuid != survey.replacing]
    others += [each.match.device.drive for each in taken if not survey.replacing]
    name = next((name for name, settings in survey.classes.items() if is_redundant(settings)), None)
    if drive and drive in others and name:
        return f"the group has another partition of {drive}, and class {name} needs a drive for each leg"
    return None


def _lowered_figure(survey: Survey, taken: list[NewDisk], new_disk: NewDisk) -> str | None:
    """A figure can fall if the disk's own entry fills the metadata area."""
    if survey.vg is None or survey.answers is None or survey.replacing:
        return None
    before, after = (Inventory(_with(survey.vg, disks)) for disks in (taken, [*taken, new_disk]))
    for name in survey.classes:
        old, new = (
            capacity_of(each, survey.classes, name, projection=survey.projection(each)).figures
            for each in (before, after)
        )
        if new.total < old.total or new.available < old.available:
            return f"it would lower the figures of class {name}" + f": {new.obstacle}" * bool(new.obstacle)
    return None


def _with(vg: VolumeGroup, new_disks: list[NewDisk]) -> VolumeGroup:
    new = (new_disk.as_disk(f"new {new_disk.match.device.number}", vg) for new_disk in new_disks)
    disks = vg.disks | {disk.uuid: disk for disk in new}
    return replace(vg, disks=disks, metadata_free_bytes=vg.metadata_free_bytes - _DISK_TEXT * len(new_disks))


def _obstacles(survey: Survey, count: int) -> Iterator[Obstacle]:
    if survey.vg is None:
        yield from _by_the_record(survey)
    if hanging := [match for match in survey.matches if match.hangs]:
        message = f"{_paths(hanging)} does not answer, and LVM would wait for it"
        yield Obstacle(message, "Mend that disk, or take it out.")
    yield from survey.obstacles
    yield from _against_extending(survey, survey.vg, count) if survey.vg else _against_making(survey)


def _by_the_record(survey: Survey) -> Iterator[Obstacle]:
    known, if_gone = survey.known, advice.for_lost_group(survey.name)
    were = ", ".join(sorted(path or uuid for uuid, path in known.disks.items()))
    if known.uuid:
        yield Obstacle(f"it was here before, on {were}, and is never made anew on other disks", if_gone)
    elif not known.disks.keys() <= {match.label for match in survey.matches}:
        yield Obstacle(f"the driver began to make it on {were}, and those disks are not all here", if_gone)


def _against_making(survey: Survey) -> Iterator[Obstacle]:
    if unread := [match for match in survey.matches if match.contents and match.contents.error]:
        message = f"{_paths(unread)} cannot be read, and may hold it"
        yield Obstacle(message, "Mend that disk, take it out, or narrow the patterns.")
    if survey.renews and (unknown := list(filter(_may_have_been_a_member, survey.matches))):
        message = f"{_paths(unknown)} is not blank, and may hold a part of it"
        yield Obstacle(message, advice.for_lost_group(survey.name))
    if survey.answers is None:
        return
    if sightings := survey.answers.sightings:
        message = f"it is on {', '.join(each.path for each in sightings)}, where LVM may not use it"
        yield Obstacle(message, "`headroom check` names the setting that is in the way.")
    if nameless := [each.path for each in survey.answers.accepted.values() if each.in_use and not each.group]:
        message = f"{', '.join(nameless)} is in a group whose metadata is missing, which may be this one"
        yield Obstacle(message, advice.FOR_USED_DISK)


def _may_have_been_a_member(match: Match) -> bool:
    """As a disk does whose label has been overwritten."""
    found = match.contents
    return bool(found and not found.signatures and not (found.starts_with_zeros and found.ends_with_zeros))


def _against_extending(survey: Survey, vg: VolumeGroup, count: int) -> Iterator[Obstacle]:
    if vg.missing_disks and not survey.replacing:
        message = f"it is missing {vg.describe(vg.missing_disks)}, and a replacement must stay blank"
        yield Obstacle(message, advice.FOR_MISSING_DISK)
    if not vg.writable:
        yield Obstacle("it is read-only, or another host's", "See `headroom check`.")
    if vg.scope or not survey.sector_sizes:
        yield Obstacle("a disk of this node does not answer", "See the kernel's log.")
    if any(each.exported for each in _members(survey)):
        yield Obstacle("it is exported", f"If no other host uses it, run `vgimport {vg.name}`.")
    if any(not each.resizable for each in _members(survey)):
        yield Obstacle(
            "LVM has it as not resizeable", f"`vgchange --resizeable y {vg.name}` allows new disks."
        )
    if most := next((m.max_disks for m in _members(survey) if 0 < m.max_disks < len(vg.disks) + count), 0):
        way_out = f"`vgchange --maxphysicalvolumes 0 {vg.name}` lifts that."
        yield Obstacle(f"LVM limits it to {most} disks", way_out)


def head_bytes(classes: Iterable[StorageClass], disk_bytes: int, present_area_bytes: int = 0) -> int:
    """The label and the area together. The smallest area limits the group, so a new one is never smaller
    than `present_area_bytes`. An area holds the text twice, as it is and as it is to be."""
    needed = LABEL_BYTES + 2 * (_GROUP_TEXT + sum(map(_text_bytes, classes)))
    ample = min(_AMPLE_HEAD_BYTES, disk_bytes // 1024 // MIB * MIB)
    return round_up(max(min(needed, MAX_HEAD_BYTES), ample, LABEL_BYTES + present_area_bytes), MIB)


def replacement_head_bytes(
    vg: VolumeGroup, old: Disk | None, disk_bytes: int, present_area_bytes: int
) -> int:
    """No more than the group has. It is less where only that gives the disk as many extents as the old one,
    whose own head may be no whole number of MiB, or smaller than those of the other disks."""
    present = LABEL_BYTES + present_area_bytes
    usual = round_up(present, MIB)
    if old is None:
        return usual
    own = old.first_extent_at // _BLOCK_BYTES * _BLOCK_BYTES
    holds_the_text = own >= _LEAST_HEAD_BYTES and vg.metadata_free_bytes - (present - own) // 2 >= _GROUP_TEXT
    enough = (disk_bytes - own) // vg.extent_bytes >= old.extents > (disk_bytes - usual) // vg.extent_bytes
    return own if enough and holds_the_text else usual


def _text_bytes(settings: StorageClass) -> int:
    """With the longest tags, and with the room for two more volumes that the figures keep in reserve."""
    layout = layout_of(settings.layout)
    parts = layout.metadata_extents * layout.legs
    each = (1 + parts) * MAX_RECORD_BYTES + (1 + 2 * parts) * _LV_TEXT + layout.legs * _LEG_TEXT
    return _CLASS_TEXT + (settings.max_volumes + 2) * each
