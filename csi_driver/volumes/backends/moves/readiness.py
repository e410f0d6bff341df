"""Which steps of a plan wait for no other."""

from collections.abc import Iterator
from itertools import islice

from csi_driver.capacity.extents import Index, within
from csi_driver.volumes.backends.moves.holders import runs_of
from csi_driver.volumes.backends.moves.steps import (
    AwaitRemoval,
    AwaitSync,
    Discard,
    Finish,
    GiveUp,
    Move,
    Rebuild,
    Rejoin,
    Step,
    TagDisk,
    TakeOut,
    Vacate,
    WipeDisk,
)
from csi_driver.volumes.state.inventory import Inventory
from csi_driver.volumes.state.upkeep.orders import Order


def ready(
    inventory: Inventory, steps: list[Step], opening: list[Step], away: set[str], gone: set[str]
) -> Iterator[Step]:
    """`away` has the missing disks, and `gone` those of them that are to be given up."""
    vg = inventory.vg
    if any(isinstance(step, Rejoin) for step in steps):
        yield from opening
        return
    free = Index(run for disk in vg.disks.values() for run in disk.free)
    copied = {v.lv.origin for v in inventory.temporary() if v.lv.is_classic_snapshot}
    moving = [run for pvmove in vg.pvmoves for run in pvmove.source]
    vacating = next((index for index, step in enumerate(steps) if isinstance(step, Vacate)), len(steps))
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
                    or (needs_whole and (away or vg.pvmoves))
                    or free.outside(step.target)
                    or index > vacating
                )
            case Vacate() | GiveUp():
                is_ready = not copied and not moving and not any(_concerns(each, gone) for each in before)
            case TagDisk():
                is_ready = not away
            case WipeDisk(disk) | TakeOut(Order(disk)):
                is_ready = not away and not any(_concerns(each, {disk}) for each in before)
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
            return isinstance(step, AwaitSync | Vacate)
    return any(run.disk in disks for run in runs)
