"""A group as it is once a plan has been carried out."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import replace

from csi_driver.capacity.extents import Leg, Run, merged, per_disk, section, without
from csi_driver.disks.holders import runs_of
from csi_driver.disks.replace.move import Move, with_spare_moved
from csi_driver.disks.replace.rebuild import Rebuild
from csi_driver.disks.replace.room import Room
from csi_driver.lvm import LogicalVolume, Part, VolumeGroup
from csi_driver.metadata import Order, group_tags


def with_inherited_tags(vg: VolumeGroup, given: Iterable[Order]) -> VolumeGroup:
    """LVM tags no disk while another is missing, so a new one gets its tags late."""
    disks = dict(vg.disks)
    for order in given:
        if order.onto in disks:
            disks[order.onto] = replace(disks[order.onto], tags=disks[order.onto].tags | order.disk_tags)
    return replace(vg, disks=disks)


def without_placeholder(vg: VolumeGroup) -> VolumeGroup:
    """As it is once the piece that is being moved has ended, or was undone."""
    runs = vg.placeholder.runs if vg.placeholder else []
    disks = {
        run.disk: replace(vg.disks[run.disk], free=merged([*vg.disks[run.disk].free, run])) for run in runs
    }
    volumes = {name: lv for name, lv in vg.volumes.items() if lv is not vg.placeholder}
    return replace(vg, disks=vg.disks | disks, volumes=volumes)


def moved(leg: Leg, disk: str, target: Leg) -> Leg:
    """The leg with the target's extents in place of those on this disk."""
    result: list[Run] = []
    done = 0
    for run in leg:
        if run.disk == disk:
            result += section(target, done, done + run.length)
            done += run.length
        else:
            result.append(run)
    return tuple(result)


def after(
    vg: VolumeGroup,
    leaving: Set[str],
    room: Room,
    removed: Sequence[LogicalVolume],
    moves: Iterable[Move | Rebuild],
    spare: Part,
    wiped: Iterable[Run],
) -> VolumeGroup:
    def legs_after(part: Part) -> tuple[Leg, ...]:
        legs = room.legs.get(part.name, part.legs)
        return tuple(tuple(run for run in leg if run.disk not in leaving) for leg in legs)

    names = {lv.name for lv in removed}
    kept = [lv for lv in vg.volumes.values() if lv.name not in names and lv.pool not in names]
    volumes = {lv.name: _with_legs(lv, [legs_after(part) for part in lv.parts]) for lv in kept}
    (spare_runs,) = legs_after(spare)
    if per_disk(spare_runs).total() < per_disk(vg.spare).total():
        spare_runs = ()
    held = [*spare_runs, *(run for lv in volumes.values() for run in runs_of(lv))]
    before = [*vg.spare, *(run for lv in vg.volumes.values() for run in runs_of(lv))]
    # Only steps that keep all classes from allocating free or wipe anything on the disks that stay.
    free = merged([*room.free, *_less(_less([*before, *wiped], held), room.free)])
    disks = {
        uuid: replace(disk, free=tuple(run for run in free if run.disk == uuid))
        for uuid, disk in vg.disks.items()
        if uuid not in leaving
    }
    tags = replace(group_tags.of(vg), orders={})
    for step in moves:
        if isinstance(step, Move) and step.lv is None:
            tags = with_spare_moved(tags, step.source, step.target)
    return replace(vg, disks=disks, volumes=volumes, spare=spare_runs, tags=tags.to_store(), pvmoves=())


def _less(runs: Iterable[Run], holes: Iterable[Run]) -> tuple[Run, ...]:
    return without(merged(runs), merged(holes))


def _with_legs(lv: LogicalVolume, legs: list[tuple[Leg, ...]]) -> LogicalVolume:
    if legs == [part.legs for part in lv.parts]:
        return lv
    inner = tuple(run for part in legs for leg in part for run in leg) if lv.inner_runs else ()
    if lv.hidden_parts:
        parts = tuple(replace(part, legs=each) for part, each in zip(lv.parts, legs, strict=True))
        return replace(lv, hidden_parts=parts, inner_runs=inner, health="")
    return replace(lv, legs=legs[0], inner_runs=inner)
