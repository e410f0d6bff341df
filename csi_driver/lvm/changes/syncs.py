"""Sparing an array the sync of extents whose legs agree already, setting it up anew, and pausing a scrub.

`lvcreate --nosync` spares a new array its sync, and marks it for good. When a marked array grows, LVM has the
kernel skip the sync whatever the new extents hold, and give up any sync that was running. The kernel also
keeps the old size for scrubs and for its bitmap. So the mark is taken off at once, and an adopted array
loses it before it grows.
"""

import re

from csi_driver.host import mapper, targets
from csi_driver.lvm import lock_files
from csi_driver.lvm.changes import exchange, guard
from csi_driver.lvm.model import Scope, VolumeGroup, device_name


def unmark(vg: VolumeGroup, part: str) -> None:
    """LVM itself takes the mark off only by syncing the whole array."""
    mark = re.compile(rf'^({re.escape(part)} \{{\nid = .*\nstatus = .*), "NOTSYNCED"', re.MULTILINE)
    with lock_files.exclusive(vg) as lock:
        exchange.commit(vg, lock, lambda text: mark.sub(r"\1", text))


def skip_growth(vg: VolumeGroup, part: str) -> None:
    """For an array that was in sync, and has just grown onto zeros. The kernel gives its sync up if the same
    table is loaded again with `nosync`. It refuses that for raid6, whose sync writes nothing there."""
    array = targets.raid(device_name(vg.name, part))
    if array and not array.rebuilding:
        reload(vg.scope, vg.name, part, nosync=True)


def reload(scope: Scope, group: str, part: str, nosync: bool = False) -> bool:
    """Have the kernel set an array up anew from the table that it has. False if that is left to LVM: for one
    that has dropped a leg, has a snapshot, or was told to sync."""
    name = device_name(group, part)
    array, table = targets.raid(name), mapper.table(name)
    if not array or array.dropped or [kind for _, kind, _ in table] != ["raid"]:
        return False
    sectors, kind, parameters = table[0]
    level, count, chunk, *rest = parameters.split()
    if "sync" in rest or "rebuild" in rest or (nosync and level.startswith("raid6")):
        return False
    others = [word for word in rest if word != "nosync"]
    holder = part.removesuffix("_tdata").removesuffix("_tmeta")

    def load(*options: str) -> None:
        words = (level, str(int(count) + len(options) - len(rest)), chunk, *options)
        mapper.swap_table(name, [(sectors, kind, " ".join(words))])

    with guard.resuming_after_a_failure(scope, group, holder), guard.at_rest(device_name(group, holder)):
        skips = nosync and not (targets.raid(name) or array).dropped
        if skips:
            load("nosync", *others)
        # Otherwise the next create or delete in the pool would load LVM's table, with writes under way.
        if not skips or holder != part:
            load(*others)
    return True


def has_skipped(vg: VolumeGroup, part: str) -> bool:
    """Whether the kernel's table still says so. LVM's next one will not."""
    return any("nosync" in parameters.split() for *_, parameters in mapper.table(device_name(vg.name, part)))


def pause_scrub(vg: VolumeGroup, part: str) -> None:
    """The kernel remembers the progress that it has last reported, but not the differences that it found."""
    targets.tell_raid(device_name(vg.name, part), "idle")


def resume_scrub(vg: VolumeGroup, part: str) -> None:
    targets.tell_raid(device_name(vg.name, part), "check")
