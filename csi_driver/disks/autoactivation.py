"""Keeping the host from starting our volumes and arrays at boot.

It would read what tenants have written before a udev rule in /run is back, and assemble the arrays and groups
that it finds. And it knows nothing of stale legs: after it has run one alone, the kernel copies that leg over
the newer one.

New volumes have autoactivation off. This job turns it off for pools on RAID, and for volumes that were
adopted or made by an earlier version. It cannot wait until a leg drops out, since that leg's disk would not
learn of it.
"""

from collections.abc import Iterator

from csi_driver.classes.thin import own_pools
from csi_driver.engine import Context, Job
from csi_driver.lvm import LogicalVolume
from csi_driver.metadata import State
from csi_driver.node import Inventory

# For the calls that wait for the lock.
_PAUSE_SECONDS = 0.05


def _next(inventory: Inventory) -> LogicalVolume | None:
    vg = inventory.vg
    if not vg.writable or vg.missing_disks or vg.pvmoves:
        return None
    pools = (lv for lv in inventory.foreign() if lv.is_thin_pool and own_pools.is_ours(lv))
    ours = (*filter(vg.is_on_raid, pools), *(volume.lv for volume in inventory.where(State.READY)))
    # A classic snapshot comes up only with its origin.
    return next((lv for lv in ours if lv.autoactivates and not lv.is_classic_snapshot), None)


class TurnOffAutoactivation(Job):
    kind = "change"

    def run(self, context: Context) -> None:
        while True:
            with context.group.lock.held():
                if (lv := _next(context.inventory)) is None:
                    return
                context.writer.set_autoactivation(lv, False)
            context.stop.sleep(_PAUSE_SECONDS)


def due(inventory: Inventory) -> Iterator[Job]:
    if _next(inventory):
        yield TurnOffAutoactivation(f"autoactivation in group {inventory.vg.name}")
