"""What comes before any other step: disks that join the group, or have returned to it."""

from collections.abc import Iterator
from dataclasses import dataclass

from csi_driver.disks.replace.disk_steps import AddDisk, Finish, Rejoin
from csi_driver.disks.replace.step import DiskStep
from csi_driver.lvm import VolumeGroup, redundancy
from csi_driver.metadata import Action, group_tags
from csi_driver.volumes import volume_names


@dataclass(frozen=True)
class Blocker:
    """What keeps a disk in the group, until an operator decides."""

    # A volume's ID, a foreign volume's name, or a disk.
    name: str
    reason: str
    # The logical volume that holds its extents.
    holder: str = ""
    # There is no place for it, so the order is not given at all.
    refuses: bool = False
    # `lose` or `move`, if that option would settle it.
    option: str = ""
    # For a volume of ours.
    claim: str | None = None

    def __str__(self) -> str:
        return f"{volume_names.titled(self.name, self.claim)}: {self.reason}"


def first_steps(vg: VolumeGroup, left: list[Blocker]) -> Iterator[DiskStep]:
    """The disks that cannot be taken back yet are added to `left`."""
    given = group_tags.of(vg).orders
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
            yield Rejoin(order, tuple(each for each in given.values() if each.disk in back))
        if order.onto and order.onto not in vg.disks:
            yield AddDisk(order)


def why_not_back(vg: VolumeGroup, better: set[str]) -> str:
    return (
        f"it may have missed writes that only {vg.describe(better)} has. Bring that back and rejoin it too, "
        "or accept old data with `headroom rejoin --stale`"
    )
