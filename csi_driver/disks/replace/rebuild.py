"""The steps that fill a new leg from the others."""

import logging
from collections.abc import Set
from dataclasses import dataclass, replace
from functools import partial

from csi_driver.capacity import without
from csi_driver.disks.holders import runs_of
from csi_driver.disks.replace import arrays
from csi_driver.disks.replace.step import DiskStep, LegStep, holder_of, list_what_is_freed
from csi_driver.engine import Context, Rest, Situation, Writer
from csi_driver.errors import ProgramFailed, WrongState
from csi_driver.lvm import LogicalVolume, VolumeGroup, redundancy
from csi_driver.lvm.usage import Incomplete
from csi_driver.node import Inventory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rebuild(LegStep):
    """Start to fill a new leg, in place of this one."""

    lv: LogicalVolume
    # The old leg's disk, if that is here but gives errors.
    failing: str = ""
    # Whether `DropMissingLegs` comes first.
    awaits_drop: bool = False

    action = "rebuild"

    def ready(self, now: Situation) -> bool:
        return not self.awaits_drop and self.can_start(now.inventory, bool(self.failing))

    def run(self, context: Context) -> Rest:
        vg, tags, part, holder = context.vg, context.inventory.tags, self.part, holder_of(context, self.lv)
        state = arrays.started(context.writer, vg, self.lv, part.name, refreshing=not self.failing)
        if state.array and state.array.is_busy and state.array.syncing:  # LVM would refuse.
            return partial(arrays.await_idle, vg, [part.name], context.stop)
        if not redundancy.survives(part.segment_type, len(part.legs), state.lost | {self.leg}):
            raise WrongState(f"{holder.name} has too few legs in sync to rebuild one")
        # LVM chooses which of the missing legs it replaces.
        list_what_is_freed(context, holder, (run for n in {self.leg, *state.missing} for run in part.legs[n]))
        context.writer.update_group(vg, replace(tags, rebuilding=tags.rebuilding | {part.name}))
        log.info("rebuilding a leg of %s on %s", holder.name, vg.describe({run.disk for run in self.target}))
        try:
            context.writer.rebuild(vg, self.lv, part, self.target, self.failing)
        except ProgramFailed as error:
            raise WrongState(f"cannot rebuild a leg of {holder.name}: {error}") from error
        if without(self.target, runs_of(context.group.cache.require().vg.volumes[self.lv.name])):
            raise WrongState(f"LVM did not rebuild {holder.name} where it was told")
        return None


@dataclass(frozen=True)
class AwaitSync(DiskStep):
    """Follow a rebuild to its end. After a reboot it goes on only once its volume is active."""

    part: str

    action, announces = "wait", False

    def concerns(self, disks: Set[str]) -> bool:
        return True

    def describe(self, inventory: Inventory) -> str:
        return f"wait for the rebuild of {self.part}"

    def bytes_left(self, inventory: Inventory) -> int:
        return arrays.unsynced_bytes(inventory.vg, {self.part})

    def run(self, context: Context) -> Rest:
        vg, tags = context.vg, context.inventory.tags
        if lv := self._owner(vg):
            try:
                arrays.started(context.writer, vg, lv, self.part, refreshing=False)
            except Incomplete as error:
                log.warning("the rebuild of %s cannot go on: %s", self.part, error)
                context.writer.update_group(vg, replace(tags, halted=tags.halted | {self.part}))

        def wait() -> None:
            arrays.await_idle(vg, [self.part], context.stop)
            with context.group.lock.held():
                self._end(context.writer, context.group.cache.require())

        return wait

    def _owner(self, vg: VolumeGroup) -> LogicalVolume | None:
        return next((lv for lv in vg.volumes.values() if self.part in (each.name for each in lv.parts)), None)

    def _end(self, writer: Writer, inventory: Inventory) -> None:
        """If a further disk has gone meanwhile, the next plan deals with that."""
        vg, tags = inventory.vg, inventory.tags
        if (lv := self._owner(vg)) and (state := arrays.state_of(vg, lv, self.part)).array:
            if state.array.is_busy and state.array.syncing:
                return
            legs, unsynced = state.part.legs, state.dropped | state.rebuilding
            behind = {run.disk for n in unsynced for run in legs[n]} - tags.leaving.keys()
            if behind and redundancy.survives(state.part.segment_type, len(legs), state.lost):
                arrays.refresh(writer, vg, lv)
                raise WrongState(
                    f"the rebuild of {self.part} on {vg.describe(behind)} has stopped. See the kernel's log"
                )
        writer.update_group(vg, replace(tags, rebuilding=tags.rebuilding - {self.part}))
