"""The job that carries out a group's orders, a round of steps at a time, for as long as there is any."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from csi_driver.capacity.extents import per_disk, section, within, without
from csi_driver.disks.holders import runs_of
from csi_driver.disks.replace import planner, recovery
from csi_driver.disks.replace.arrays import observe
from csi_driver.disks.replace.missing import AwaitRemoval
from csi_driver.disks.replace.move import Move, Pieces
from csi_driver.disks.replace.planner import Plan
from csi_driver.disks.replace.rebuild import AwaitSync, Rebuild
from csi_driver.disks.replace.step import FOR_A_DYING_DISK, DiskStep
from csi_driver.engine import Context, Job, Step, carry_out
from csi_driver.errors import WrongState
from csi_driver.lvm import VolumeGroup
from csi_driver.metadata import group_tags
from csi_driver.node import Group, Inventory, Node, Pending
from csi_driver.node.timetable import Attempt
from csi_driver.volumes import volume_names

log = logging.getLogger(__name__)

WAIT_SECONDS = 2.0
IDLE_SECONDS = 30.0
# After so many rounds with a failure, the reason goes into the group's tags.
ROUNDS_UNTIL_STUCK = 3


class Backlog:
    """Takes one plan's moves and rebuilds in turn. A plan takes as long as the group has volumes, so it is
    made anew only when something else than those steps has changed the group."""

    def __init__(self, vg: VolumeGroup, ready: Iterable[DiskStep]) -> None:
        self._basis = _basis_of(vg)
        self._steps = deque(step for step in ready if not isinstance(step, AwaitSync))

    def next(self, vg: VolumeGroup) -> DiskStep | None:
        """As it applies to the group now. None if it takes a new plan to tell."""
        if _basis_of(vg) != self._basis or not self._steps or not isinstance(self._steps[0], Move | Rebuild):
            return None
        if rebuilding := group_tags.of(vg).rebuilding:
            return AwaitSync(min(rebuilding))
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
            return None if without(source, part.legs[step.leg]) else Move(lv, part, step.leg, target, source)
        return None


def _basis_of(vg: VolumeGroup) -> object:
    disks = {uuid: (disk.path, disk.missing, disk.allocatable, disk.tags) for uuid, disk in vg.disks.items()}
    volumes = {name: (lv.size_bytes, lv.tags) for name, lv in vg.volumes.items()}
    return disks, volumes, group_tags.of(vg).orders, vg.pvmoves


class DiskWork(Job):
    kind = "work"

    def __init__(self, group_name: str) -> None:
        super().__init__(f"the disks of group {group_name}")
        self._group_name = group_name
        self._plan: Plan | None = None
        self._backlog: Backlog | None = None

    @property
    def look_seconds(self) -> float:
        return WAIT_SECONDS if self._plan and self._plan.steps else IDLE_SECONDS

    def describe(self, inventory: Inventory | None = None) -> str:
        return f"the work on {self.id}"

    def attempt(self, inventory: Inventory | None = None) -> Attempt:
        """Each try may strain a dying disk, so the pauses grow long, and only news of this group ends one."""
        return Attempt(self.key, self._group_name, first_pause_seconds=1)

    def run(self, context: Context) -> None:
        bad_rounds, self._backlog = context.node.jobs.timetable.failures(self.attempt()), None
        if not bad_rounds and self._plan is None:
            context.group.kept(Pieces).forget()
        errors = [each.error for each in carry_out(context, partial(self._ready_steps, context.group))]
        inventory = context.inventory
        if not inventory.tags.orders:
            return
        failures = (str(error) for error in errors if error and not isinstance(error, Pending))
        reason = "; ".join(dict.fromkeys((*failures, *self._failing_wipes(context.node, inventory))))
        stuck = reason if bad_rounds + 1 >= ROUNDS_UNTIL_STUCK else ""
        context.writer.update_group(inventory.vg, replace(inventory.tags, stuck=stuck))
        raise WrongState(reason) if reason else Pending("no step is ready")

    def _ready_steps(self, group: Group, inventory: Inventory) -> Iterator[Step]:
        """The runner asks only until it has one that it can take."""
        if not inventory.tags.orders:
            return
        if self._backlog and (step := self._backlog.next(inventory.vg)):
            yield step
        before, self._plan = self._plan, planner.plan(inventory, group.classes, observe(inventory.vg))
        for each in set(self._plan.left) - set(before.left if before else ()):
            log.warning("%s waits for %s", self.describe(), each)
        for number, step in enumerate(self._plan.ready):
            self._backlog = Backlog(inventory.vg, self._plan.ready[number:])
            yield step

    def _failing_wipes(self, node: Node, inventory: Inventory) -> Iterator[str]:
        steps = self._plan.steps if self._plan else ()
        awaited = {step.lv.name for step in steps if isinstance(step, AwaitRemoval)}
        for volume in (each for each in inventory.volumes.values() if each.lv.name in awaited):
            if reason := node.jobs.failure_of(volume.record.serves or volume.id):
                yield f"{volume_names.title_of(volume)} cannot be wiped: {reason}. {FOR_A_DYING_DISK}"


def due(inventory: Inventory) -> Iterator[Job]:
    if inventory.tags.orders and inventory.vg.writable:
        yield DiskWork(inventory.vg.name)
    if recovery.cut_off_repair(inventory):
        yield recovery.CompleteRepair(f"a cut-off repair in group {inventory.vg.name}")
