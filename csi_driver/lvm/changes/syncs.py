"""Sparing an array the sync of extents whose legs agree already, and pausing a scrub.

`lvcreate --nosync` does that for a new array, and marks it for good. When a marked array grows, LVM has the
kernel skip the sync whatever the new extents hold, and give up any sync that was running. The kernel also
keeps the old size for scrubs and for its bitmap. So the mark is taken off at once, and an adopted array
loses it before it grows.
"""

import re

from csi_driver.host import mapper, targets
from csi_driver.lvm import lock_files
from csi_driver.lvm.changes import exchange
from csi_driver.lvm.model import VolumeGroup, device_name


def unmark(vg: VolumeGroup, part: str) -> None:
    """LVM itself takes the mark off only by syncing the whole array."""
    mark = re.compile(rf'^({re.escape(part)} \{{\nid = .*\nstatus = .*), "NOTSYNCED"', re.MULTILINE)
    with lock_files.exclusive(vg) as lock:
        exchange.commit(vg, lock, lambda text: mark.sub(r"\1", text))


def skip_growth(vg: VolumeGroup, part: str) -> None:
    """For an array that was in sync, and has just grown onto zeros. The kernel gives its sync up if the same
    table is loaded again with `nosync`. It refuses that for raid6, whose sync writes nothing there."""
    name = device_name(vg.name, part)
    array, table = targets.raid(name), mapper.table(name)
    if not array or array.dropped or array.rebuilding or [kind for _, kind, _ in table] != ["raid"]:
        return
    sectors, kind, parameters = table[0]
    level, count, chunk, *rest = parameters.split()
    if not level.startswith("raid6") and {"nosync", "sync", "rebuild"}.isdisjoint(rest):
        mapper.swap_table(
            name, [(sectors, kind, " ".join((level, str(int(count) + 1), chunk, "nosync", *rest)))]
        )


def has_skipped(vg: VolumeGroup, part: str) -> bool:
    """Whether the kernel's table still says so. LVM's next one will not."""
    return any("nosync" in parameters.split() for *_, parameters in mapper.table(device_name(vg.name, part)))


def pause_scrub(vg: VolumeGroup, part: str) -> None:
    """The kernel remembers the progress that it has last reported, but not the differences that it found."""
    targets.tell_raid(device_name(vg.name, part), "idle")


def resume_scrub(vg: VolumeGroup, part: str) -> None:
    targets.tell_raid(device_name(vg.name, part), "check")
