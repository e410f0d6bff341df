"""Taking one plan's moves and rebuilds in turn. A plan takes as long as the group has volumes, so it is made
anew only when something else than those steps has changed the group."""

from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from csi_driver.capacity.extents import per_disk, section, within, without
from csi_driver.disks.holders import runs_of
from csi_driver.disks.replace.steps import AwaitSync, Move, Rebuild, Step
from csi_driver.lvm.model import VolumeGroup
from csi_driver.metadata import orders


class Backlog:
    def __init__(self, vg: VolumeGroup, ready: Iterable[Step]) -> None:
        self._basis, self._steps = (
            _basis_of(vg),
            deque(step for step in ready if not isinstance(step, AwaitSync)),
        )

    def next(self, vg: VolumeGroup) -> Step | None:
        """As it applies to the group now. None if it takes a new plan to tell."""
        if _basis_of(vg) != self._basis or not self._steps or not isinstance(self._steps[0], Move | Rebuild):
            return None
        if rebuilding := orders.read_rebuilding(vg.tags):
            return AwaitSync(rebuilding[0])
        while self._steps and isinstance(step := self._steps[0], Move | Rebuild) and step.lv:
            lv = vg.volumes[step.lv.name]
            part = next(each for each in lv.parts if each.name == step.part.name)
            done, whole = per_disk(within(step.target, runs_of(lv))).total(), per_disk(step.target).total()
            if done == whole:
                self._steps.popleft()
                continue
            target = section(step.target, done, whole)
            if without(target, (run for disk in {run.disk for run in target} for run in vg.disks[disk].free)):
                return None
            if isinstance(step, Rebuild):
                return replace(step, lv=lv) if part == step.part else None
            source = section(step.source, done, whole)
            return None if without(source, part.legs[step.leg]) else Move(lv, part, step.leg, source, target)
        return None


def _basis_of(vg: VolumeGroup) -> object:
    disks = {uuid: (disk.path, disk.missing, disk.allocatable, disk.tags) for uuid, disk in vg.disks.items()}
    volumes = {name: (lv.size_bytes, lv.tags) for name, lv in vg.volumes.items()}
    return disks, volumes, orders.read(vg.tags), vg.pvmoves
