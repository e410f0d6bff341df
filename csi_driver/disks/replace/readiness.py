"""Which steps of a plan wait for no other."""

from collections.abc import Iterator
from itertools import islice

from csi_driver.capacity.extents import Index, within
from csi_driver.disks.holders import runs_of
from csi_driver.disks.replace.steps import (
    AwaitRemoval,
    AwaitSync,
    Discard,
    DropMissingLegs,
    Finish,
    Move,
    Rebuild,
    Rejoin,
    RemoveDisk,
    RemoveMissingDisks,
    Step,
    TagDisk,
    WipeDisk,
)
from csi_driver.metadata.orders import Order
from csi_driver.node.inventory import Inventory


def ready(
    inventory: Inventory, steps: list[Step], opening: list[Step], missing: set[str], to_forget: set[str]
) -> Iterator[Step]:
    """`away` has the missing disks, and `gone` those of them that are to be given up."""
    vg = inventory.vg
    if any(isinstance(step, Rejoin) for step in steps):
        yield from opening
        return
    free = Index(run for disk in vg.disks.values() for run in disk.free)
    copied = {v.lv.origin for v in inventory.temporary() if v.lv.is_classic_snapshot}
    moving = [run for pvmove in vg.pvmoves for run in pvmove.source]
    vacating = next(
        (index for index, step in enumerate(steps) if isinstance(step, DropMissingLegs)), len(steps)
    )
    for index, step in enumerate(steps):
        before = islice(steps, len(opening), index)
        match step:
            case AwaitRemoval():
                is_ready = False
            case Discard(lv):
                is_ready = lv.name not in copied and (lv.is_thin_pool or not within(moving, runs_of(lv)))
            case Rebuild(lv) | Move(lv):
                needs_whole = isinstance(step, Move) or bool(step.failing)
                is_ready = not (
                    (lv and (lv.name in copied or within(moving, runs_of(lv))))
                    or (needs_whole and (missing or vg.pvmoves))
                    or free.outside(step.target)
                    or index > vacating
                )
            case DropMissingLegs() | RemoveMissingDisks():
                is_ready = (
                    not copied and not moving and not any(_concerns(each, to_forget) for each in before)
                )
            case TagDisk():
                is_ready = not missing
            case WipeDisk(disk) | RemoveDisk(Order(disk)):
                is_ready = not missing and not any(_concerns(each, {disk}) for each in before)
            case Finish():
                is_ready = all(isinstance(each, Finish) for each in before) or step in opening
            case _:
                is_ready = True
        if is_ready:
            yield step


def _concerns(step: Step, disks: set[str]) -> bool:
    match step:
        case AwaitRemoval(lv) | Discard(lv):
            runs = runs_of(lv)
        case Rebuild(_, part, leg) | Move(_, part, leg):
            runs = list(part.legs[leg])
        case WipeDisk(disk):
            return disk in disks
        case _:
            return isinstance(step, AwaitSync | DropMissingLegs)
    return any(run.disk in disks for run in runs)
