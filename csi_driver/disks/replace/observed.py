"""Asking the kernel for what a plan needs beyond LVM's metadata."""

from csi_driver.disks.replace.steps import Observed
from csi_driver.lvm import redundancy
from csi_driver.lvm.model import VolumeGroup
from csi_driver.metadata import orders


def observe(vg: VolumeGroup) -> Observed:
    leaving, failing, unreadable = orders.leaving(vg.tags).keys(), set(), set()
    stale = set()
    refused = orders.read_halted(vg.tags)
    for lv in vg.volumes.values():
        if any(part.is_raid and not leaving.isdisjoint(part.disks) for part in lv.parts):
            state = redundancy.examine(vg, lv)
            failing |= {(each.part.name, leg) for each in state.parts for leg in each.dropped}
            # A leg on a disk that has returned is about to be taken back.
            halted = not state.active and state.missing_disks and any(p.name in refused for p in lv.parts)
            if (halted or not state.readable) and not any(
                vg.disks[disk].is_here for disk in state.missing_disks
            ):
                unreadable.add(lv.name)
            if state.stale_disks:
                stale.add(lv.name)
    return Observed(frozenset(failing), frozenset(unreadable), frozenset(stale))
