"""Making sure of what free extents hold, before they are granted."""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from pathlib import Path

from csi_driver.capacity import Leg, Placement, Run, merged, per_disk, without
from csi_driver.engine import Writer
from csi_driver.host import blocks
from csi_driver.lvm import VolumeGroup
from csi_driver.lvm.shell import LATE_SECONDS
from csi_driver.metadata import Record
from csi_driver.node import Group
from csi_driver.waiting import in_thread

log = logging.getLogger(__name__)

# So much is simply read, with the group locked.
MAX_READ_BYTES = 128 << 20


def has_blank_ends(vg: VolumeGroup, placement: Placement) -> bool:
    """Whether a volume there would have no signature. Its two ends lie within the ends of its legs."""
    return all(len(leg) == 1 for leg in placement.data) and _holds_for_all(
        blocks.has_blank_ends, vg, [run for (run,) in placement.data]
    )


def is_needed(group: Group, record: Record) -> bool:
    """Whether what is added to a thick volume must be zeros. A raw one shows it to its user. And the replay
    of an xfs log passes over a block that seems newer, as one can that a copy of the filesystem has left."""
    settings = group.classes.get(record.class_name)
    has_twins = record.content == "xfs" and bool(record.source or record.has_copies)
    leaves_bytes = record.wipe != "zero" or any(each.wipe != "zero" for each in group.classes.values())
    return (record.is_raw and (settings or record).wipe != "none") or (has_twins and leaves_bytes)


def not_zeros(group: Group, vg: VolumeGroup, placement: Placement) -> tuple[Run, ...]:
    """With the group locked: the extents for the placement's data that may hold anything but zeros."""
    unknown = without(merged(run for leg in placement.data for run in leg), group.zeros.now(vg))
    is_small = per_disk(unknown).total() * vg.extent_bytes <= MAX_READ_BYTES
    return () if is_small and _holds_for_all(blocks.is_zeros, vg, unknown) else unknown


def _holds_for_all(test: Callable[[Path, range], bool], vg: VolumeGroup, runs: Iterable[Run]) -> bool:
    """False in any doubt."""
    answer = in_thread(lambda: all(test(Path(vg.disks[run.disk].path), vg.bytes_of(run)) for run in runs))
    return bool(wait([answer], LATE_SECONDS).done) and not answer.exception() and answer.result()


def begin(writer: Writer, vg: VolumeGroup, runs: Leg, class_name: str, growing: str) -> None:
    """Have these extents zeroed for the volume of this ID, or the pool of this name. They are then known to
    be zeros, and the growth is planned again."""
    id_ = writer.reserve(vg, runs, class_name, growing)
    log.info("%s zeroes the extents that %s is to grow onto", id_, growing)
