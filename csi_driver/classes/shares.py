"""What the shares of a group's classes come to, on its disks as they are."""

from collections import Counter
from collections.abc import Set

from csi_driver.capacity import Run, budgets, per_disk
from csi_driver.capacity.budgets import Budget, Division, Share
from csi_driver.classes.disks import disks_of
from csi_driver.classes.thin import own_pools
from csi_driver.config import Thin
from csi_driver.lvm import VolumeGroup
from csi_driver.node import Classes, Inventory, lasting


def budget_of(
    inventory: Inventory, classes: Classes, name: str, without: Set[str] = frozenset()
) -> Budget | None:
    """The class's own, or what the shares leave."""
    division = division_of(inventory, classes, without)
    return division.by_class.get(name, division.rest) if division else None


def division_of(inventory: Inventory, classes: Classes, without: Set[str] = frozenset()) -> Division | None:
    """As it would be `without` the volumes of these IDs. None in a group with no shares."""
    if not any(settings.share for settings in classes.values()):
        return None
    return _divided(inventory, classes, frozenset(without))


@lasting
def _divided(inventory: Inventory, classes: Classes, without: Set[str]) -> Division:
    vg = inventory.vg
    free = [run for disk in vg.disks.values() for run in disk.free]
    runs: dict[str, list[Run]] = {name: list(each) for name, each in own_pools.runs_held(vg, classes).items()}
    for id_, volume in inventory.volumes.items():
        (free if id_ in without else runs.setdefault(volume.record.class_name, [])).extend(volume.lv.runs)
    held = {name: per_disk(each) for name, each in runs.items()}
    shares = {
        name: Share(settings.share, frozenset(disks_of(vg, settings)), held.get(name, Counter()))
        for name, settings in classes.items()
        if settings.share
    }
    return budgets.divide(per_disk(free), sum(held.values(), Counter()), shares)


def why_nothing(vg: VolumeGroup, classes: Classes, name: str, budget: Budget) -> str | None:
    """Why the shares give the class no extent at all."""
    disks = budget.overdrawn or frozenset(disks_of(vg, classes[name]))
    beside = ", ".join(
        f"{other} {settings.share}"
        for other, settings in classes.items()
        if settings.share and not disks.isdisjoint(disks_of(vg, settings))
    )
    if budget.overdrawn:
        return f"the shares of {vg.describe(disks)} add up to more than 100%: {beside}"
    draws_on_the_rest = classes[name].share is None and not isinstance(classes[name].layout, Thin)
    if beside and draws_on_the_rest and not any(budget.extents[disk] for disk in disks):
        return f"it has no share, and the shares of its disks leave nothing: {beside}"
    return None
