"""Sparing an array the sync of extents whose legs agree already, and pausing a scrub.

`lvcreate --nosync` does that for a new array, and marks it for good. When a marked array grows, LVM has the
kernel skip the sync whatever the new extents hold, and give up any sync that was running. The kernel also
keeps the old size for scrubs and for its bitmap. So the mark is taken off at once, and an adopted array
loses it before it grows.
"""

import re

from csi_driver.host import targets
from csi_driver.lvm import lock_files
from csi_driver.lvm.changes import exchange
from csi_driver.lvm.model import VolumeGroup, device_name
from csi_driver.waiting import poll

SKIP_SECONDS = 2.0


def unmark(vg: VolumeGroup, part: str) -> None:
    """LVM itself takes the mark off only by syncing the whole array."""
    mark = re.compile(rf'^({re.escape(part)} \{{\nid = .*\nstatus = .*), "NOTSYNCED"', re.MULTILINE)
    with lock_files.exclusive(vg) as lock:
        exchange.commit(vg, lock, lambda text: mark.sub(r"\1", text))


def skip_growth(vg: VolumeGroup, part: str) -> None:
    """For an array that was in sync, and has just grown onto zeros. The kernel calls that sync a repair, and
    does not take it up again once it is stopped. If it cannot be stopped, it simply runs."""
    name = device_name(vg.name, part)

    def has_ended() -> bool:
        array = targets.raid(name)
        if array and array.syncing and set(array.legs) == {"A"}:
            targets.tell_raid(name, "idle")
            array = targets.raid(name)
        return not (array and array.syncing)

    poll(has_ended, SKIP_SECONDS, pause=0.02)


def pause_scrub(vg: VolumeGroup, part: str) -> None:
    """The kernel remembers the progress that it has last reported, but not the differences that it found."""
    targets.tell_raid(device_name(vg.name, part), "idle")


def resume_scrub(vg: VolumeGroup, part: str) -> None:
    targets.tell_raid(device_name(vg.name, part), "check")
