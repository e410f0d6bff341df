"""The logical volumes that have extents of their own: whose each is, and what rests on it."""

import re
from collections import defaultdict
from dataclasses import dataclass

from csi_driver.capacity import Run
from csi_driver.classes import backend_of
from csi_driver.classes.thin import own_pools
from csi_driver.lvm import LogicalVolume
from csi_driver.node import Classes, Inventory, Volume, derived

_EXTRACTED = re.compile(r"(.+)_r(?:image|meta)_\d+_extracted")


@dataclass(frozen=True)
class Holder:
    lv: LogicalVolume
    # Ours that it is, or that lie in it if it is a thin pool.
    volumes: tuple[Volume, ...]
    # The thin volumes in it, or its snapshots. LVM removes them with it.
    dependents: tuple[LogicalVolume, ...]
    # Empty if it serves no class.
    class_name: str
    is_remnant: bool = False

    @property
    def is_foreign(self) -> bool:
        return not (self.volumes or self.class_name or self.is_remnant or own_pools.is_ours(self.lv))

    @property
    def own(self) -> Volume | None:
        return None if self.lv.is_thin_pool else next(iter(self.volumes), None)

    @property
    def name(self) -> str:
        return self.own.id if self.own else self.lv.name

    @property
    def is_going(self) -> bool:
        """Whether a job will remove it."""
        return bool(self.own and (self.own.record.deleted or self.own.record.serves))

    @property
    def runs(self) -> list[Run]:
        return runs_of(self.lv)


def runs_of(lv: LogicalVolume) -> list[Run]:
    return [run for part in lv.parts for leg in part.legs for run in leg]


def array_of_remnant(lv: LogicalVolume) -> str | None:
    """For what LVM leaves of an old leg if it is cut off in a repair: the name of its array."""
    remnant = _EXTRACTED.fullmatch(lv.name)
    return remnant[1] if remnant else None


@derived
def holders_in(inventory: Inventory, classes: Classes) -> list[Holder]:
    vg = inventory.vg
    volumes: defaultdict[str, list[Volume]] = defaultdict(list)
    for volume in inventory.volumes.values():
        volumes[vg.holder_of(volume.lv).name].append(volume)
    dependents: defaultdict[str, list[LogicalVolume]] = defaultdict(list)
    for lv in vg.volumes.values():
        # A thin volume can have a thick one as its external origin.
        dependents[lv.pool].append(lv)
        dependents[lv.origin].append(lv)
    pools = {backend_of(each).pool_name(each): name for name, each in classes.items()}
    parts = {part.name for lv in vg.volumes.values() if volumes[lv.name] for part in lv.parts}

    def holder(lv: LogicalVolume) -> Holder:
        ours = volumes[lv.name]
        of_volumes = ours[0].record.class_name if ours else ""
        class_name = pools.get(lv.name, of_volumes) if lv.is_thin_pool else of_volumes
        return Holder(lv, tuple(ours), tuple(dependents[lv.name]), class_name, array_of_remnant(lv) in parts)

    return [holder(lv) for lv in vg.volumes.values() if not lv.is_thin]
