"""What comes before any other step: disks that join the group, or have returned to it."""

from collections.abc import Iterator

from csi_driver.disks.replace.steps import AddDisk, Blocker, Finish, Rejoin, Step
from csi_driver.lvm import redundancy
from csi_driver.lvm.model import VolumeGroup
from csi_driver.metadata import orders
from csi_driver.metadata.orders import Action


def first_steps(vg: VolumeGroup, left: list[Blocker]) -> Iterator[Step]:
    """The disks that cannot be taken back yet are added to `left`."""
    given = orders.read(vg.tags)
    back = {disk for disk in vg.missing_disks if vg.disks[disk].is_here and disk in given}
    back -= {disk for disk in back if given[disk].action is Action.FORGET}
    # They are taken back together, so one that has to wait can hold up another.
    while waiting := {
        disk: better
        for disk in back
        if (better := redundancy.better_copies(vg, disk, {*vg.missing_disks} - back))
    }:
        left += (Blocker(vg.disks[disk].name, why_not_back(vg, better)) for disk, better in waiting.items())
        back -= waiting.keys()
    for order in given.values():
        disk = vg.disks.get(order.disk)
        returned = bool(disk and disk.missing and disk.is_here)
        if order.action is Action.FORGET and disk and disk.is_here:
            yield Finish(order)
        elif order.disk in back or (order.action is Action.REJOIN and not returned):
            yield Rejoin(order)
        if order.onto and order.onto not in vg.disks:
            yield AddDisk(order)


def why_not_back(vg: VolumeGroup, better: set[str]) -> str:
    return (
        f"it may have missed writes that only {vg.describe(better)} has. Bring that back and rejoin it too, "
        "or accept old data with `headroom rejoin --stale`"
    )
