"""Telling, before a volume is made, that its extents hold no signature of an earlier one."""

from concurrent.futures import wait
from pathlib import Path

from csi_driver.capacity.placement import Placement
from csi_driver.host import blocks
from csi_driver.lvm.model import VolumeGroup
from csi_driver.lvm.shell import LATE_SECONDS
from csi_driver.waiting import in_thread


def are_blank(vg: VolumeGroup, placement: Placement) -> bool:
    """False in any doubt. In every layout, the two ends of a volume lie within the ends of its legs."""
    if any(len(leg) > 1 for leg in placement.data):
        return False

    def look() -> bool:
        for (run,) in placement.data:
            disk = vg.disks[run.disk]
            start, end = (disk.first_extent_at + extent * vg.extent_bytes for extent in (run.start, run.end))
            if not blocks.has_blank_ends(Path(disk.path), range(start, end)):
                return False
        return True

    answer = in_thread(look)
    return bool(wait([answer], LATE_SECONDS).done) and not answer.exception() and answer.result()
