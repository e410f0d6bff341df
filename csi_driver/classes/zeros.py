"""Making sure of what free extents hold, before they are granted."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from pathlib import Path
from typing import TypeVar

from csi_driver.capacity import Layout, Leg, Placement, Run, merged, per_disk, without
from csi_driver.engine import Context, Legs, Site, Writer
from csi_driver.errors import Busy, Unavailable
from csi_driver.host import blocks
from csi_driver.lvm import VolumeGroup
from csi_driver.lvm import settings as lvm_settings
from csi_driver.lvm.cache import ondisk
from csi_driver.lvm.shell import LATE_SECONDS
from csi_driver.metadata import Record
from csi_driver.node import Group
from csi_driver.waiting import in_thread

log = logging.getLogger(__name__)

_T = TypeVar("_T")
# So much is simply read, with the group locked.
MAX_READ_BYTES = 128 << 20


class _MadeOnZeros(set[str]):
    pass


def has_blank_ends(vg: VolumeGroup, placement: Placement) -> bool:
    """Whether a volume there would have no signature. Its two ends lie within the ends of its legs."""

    def look() -> bool:
        runs = (run for (run,) in placement.data)
        return all(blocks.has_blank_ends(Path(vg.disks[run.disk].path), vg.bytes_of(run)) for run in runs)

    return all(len(leg) == 1 for leg in placement.data) and _in_time(look, False)


def is_needed(group: Group, record: Record) -> bool:
    """Whether what is added to a thick volume must be zeros. A raw one shows it to its user. And the replay
    of an xfs log passes over a block that seems newer, as one can that a copy of the filesystem has left."""
    settings = group.classes.get(record.class_name)
    has_twins = record.content == "xfs" and bool(record.source or record.has_copies)
    leaves_bytes = record.wipe != "zero" or any(each.wipe != "zero" for each in group.classes.values())
    return (record.is_raw and (settings or record).wipe != "none") or (has_twins and leaves_bytes)


def not_zeros(context: Context, placement: Placement, reads: bool = True) -> tuple[Run, ...]:
    """With the group locked: the extents for the placement's data that may hold anything but zeros. With
    `reads`, a few that are not known are read, and are zeroed if they are ours to zero."""
    vg = context.vg
    unknown = without(_data_of(placement), context.group.zeros.now(vg).runs)
    if not (unknown and reads) or per_disk(unknown).total() * vg.extent_bytes > MAX_READ_BYTES:
        return unknown
    used = _in_time(lambda: tuple(each for run in unknown for each in used_extents(vg, run)), unknown)
    try:
        return without(used, context.writer.zero_free(vg.name, used)) if used else ()
    except (Busy, OSError):
        return used


def can_skip_sync(layout: Layout) -> bool:
    """LVM refuses that for raid6, whose first sync only reads if it finds zeros."""
    return layout.kind in ("raid1", "raid10", "raid5") and lvm_settings.current().activation


def site_of(
    context: Context, layout: Layout, placement: Placement, unknown: Sequence[Run], may_guess: bool = True
) -> Site:
    """`unknown` is what `not_zeros` has given. Only the first sync of a raid1 writes without looking, so only
    that is worth sparing on a disk that was blank and has not been read yet."""
    if not can_skip_sync(layout):
        return Site(layout, placement, Legs.UNKNOWN)
    if not unknown:
        return Site(layout, placement, Legs.AGREE)
    is_likely = (
        may_guess
        and layout.kind == "raid1"
        and not without(unknown, context.group.zeros.now(context.vg).everything)
        and has_blank_ends(context.vg, placement)
    )
    return Site(layout, placement, Legs.PROBABLY_AGREE if is_likely else Legs.UNKNOWN)


def used_extents(vg: VolumeGroup, run: Run) -> tuple[Run, ...]:
    """Those that hold anything but zeros, or cannot be read."""
    extents = [Run(run.disk, start, 1) for start in range(run.start, run.end)]
    try:
        with ondisk.opened(vg.disks[run.disk]) as descriptor:
            blank = list(blocks.are_zeros(descriptor, map(vg.bytes_of, extents)))
    except ondisk.Unreadable:
        raise Unavailable(f"{vg.disks[run.disk].path} is no longer the disk {run.disk}") from None
    return merged(extent for extent, is_blank in zip(extents, blank, strict=True) if not is_blank)


def _data_of(placement: Placement) -> tuple[Run, ...]:
    return merged(run for leg in placement.data for run in leg)


def _in_time(read: Callable[[], _T], in_doubt: _T) -> _T:
    answer = in_thread(read)
    return answer.result() if wait([answer], LATE_SECONDS).done and not answer.exception() else in_doubt


def made_on_zeros(group: Group) -> set[str]:
    """The IDs of the copies that were made on zeros, and have not been written to."""
    return group.kept(_MadeOnZeros)


def begin(writer: Writer, vg: VolumeGroup, runs: Leg, class_name: str, growing: str) -> None:
    """Have these extents zeroed for the volume of this ID, or the pool of this name. They are then known to
    be zeros, and the growth is planned again."""
    id_ = writer.reserve(vg, runs, class_name, growing)
    log.info("%s zeroes the extents that %s is to grow onto", id_, growing)
