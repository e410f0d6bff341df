"""The steps that take a disk into its group and out of it."""

import logging
import time
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace

from csi_driver.capacity import Leg, per_disk, within
from csi_driver.disks.replace import arrays, recovery
from csi_driver.disks.replace.step import DiskStep, all_holders, record_former, waits_for_none
from csi_driver.engine import Context, Rest, Situation, Writer
from csi_driver.errors import HeadroomError, Unavailable, WrongState
from csi_driver.host import devices, locks
from csi_driver.lvm import VolumeGroup, advice, hidden, redundancy
from csi_driver.metadata import group_tags
from csi_driver.metadata.orders import UNKNOWN_DISK, Action, Former, Order
from csi_driver.node import Inventory, Pending
from csi_driver.volumes.wipe.unwiped import ReserveUnwiped

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _OrderStep(DiskStep):
    order: Order


class AddDisk(_OrderStep):
    """Add the new disk, which has its label, to the group."""

    def describe(self, inventory: Inventory) -> str:
        return f"add the disk that replaces {self.order.disk}"

    def run(self, context: Context) -> None:
        found = [each for each in hidden.accepted() if each.uuid == self.order.onto and not each.in_use]
        number = devices.number_of(found[0].path) if len(found) == 1 else None
        device, name = devices.Scan().device(number, found[0].path) if number else None, context.vg.name
        if device is None:
            raise Unavailable("the new disk is not here. Repeat the command with another, or add --cancel")
        # Not while a command is deciding whether that disk is in the group.
        if (lock := locks.lock_within(f"disks.{name}", 1.0)) is None:
            raise Pending("an order is being given")
        with lock:
            context.writer.add_disks(name, [device.node])
        log.info("extended volume group %s with %s, in place of %s", name, device.path, self.order.name)


@dataclass(frozen=True)
class Rejoin(_OrderStep):
    """Take back a disk that has returned, and bring its legs up to date."""

    # All that LVM still calls missing. They go back at once, so that no array starts from the first alone.
    returned: tuple[Order, ...]

    action = "rejoin"

    def describe(self, inventory: Inventory) -> str:
        return f"take {self.order.path} back, and bring its legs up to date"

    def bytes_left(self, inventory: Inventory) -> int:
        vg, disk = inventory.vg, self.order.disk
        parts = {part.name for lv in vg.volumes.values() for part in lv.parts if disk in part.disks}
        return arrays.unsynced_bytes(vg, parts)

    def run(self, context: Context) -> Rest:
        vg, disk = context.vg, context.vg.disks.get(self.order.disk)
        if self.order in self.returned:
            restore(context.writer, vg, self.returned)
            return None
        parts = list(self._take_legs_back(context)) if disk and disk.is_here else []

        def wait() -> None:
            arrays.await_idle(vg, parts, context.stop)
            context.writer.update_group(vg, context.inventory.tags.without_order(self.order.disk))

        return wait

    def _take_legs_back(self, context: Context) -> Iterator[str]:
        """Gives the RAID parts on the disk. What cannot be mended says so in its condition."""
        vg = context.vg
        for holder in all_holders(context):
            lv = holder.lv
            if holder.is_foreign or lv.is_classic_snapshot or self.order.disk not in vg.disks_under(lv):
                continue
            parts, state = [part.name for part in lv.parts if part.is_raid], redundancy.examine(vg, lv)
            try:
                # An array that is started with a disk missing cannot tell whether its legs are the newest.
                if state.needs_refresh or (parts and not state.missing_disks):
                    arrays.refresh(context.writer, vg, lv)
            except HeadroomError as error:
                log.warning("cannot bring %s back into step: %s", holder.name, error)
            yield from parts


def restore(writer: Writer, vg: VolumeGroup, back: Sequence[Order]) -> None:
    """What `--lose` has named has its data again."""
    if rivals := [order.disk for order in back if redundancy.is_rival(vg, order.disk)]:
        raise WrongState(advice.for_rival_disks(vg, rivals))
    harmless = (replace(order, lose=frozenset()) for order in back if order.lose)
    writer.update_group(vg, group_tags.of(vg).with_orders(*harmless))
    log.info("taking %s back into group %s", vg.describe(order.disk for order in back), vg.name)
    writer.restore_disks(vg, (order.disk for order in back))


@dataclass(frozen=True)
class TagDisk(DiskStep):
    disk: str
    tags: frozenset[str]

    action = "tag"

    def ready(self, now: Situation) -> bool:
        return not now.inventory.vg.missing_disks

    def describe(self, inventory: Inventory) -> str:
        return f"tag {inventory.vg.disks[self.disk].name} with {', '.join(sorted(self.tags))}"

    def run(self, context: Context) -> None:
        context.writer.change_disk(context.vg, self.disk, self.tags)


@dataclass(frozen=True)
class WipeDisk(DiskStep):
    """Hand the extents that our volumes have left on a disk to a wipe."""

    disk: str
    runs: Leg

    action = "wipe"

    def ready(self, now: Situation) -> bool:
        return not now.inventory.vg.missing_disks and waits_for_none(now, {self.disk})

    def concerns(self, disks: Set[str]) -> bool:
        return self.disk in disks

    def describe(self, inventory: Inventory) -> str:
        return f"wipe where {inventory.vg.disks[self.disk].name} held volumes"

    def bytes_left(self, inventory: Inventory) -> int:
        return per_disk(self.runs).total() * inventory.vg.extent_bytes

    def run(self, context: Context) -> None:
        vg, listed = context.vg, context.inventory.tags.unwiped
        if vg.placeholder:  # Its detour may still write there.
            context.writer.end_move(vg)
            return
        if not vg.disks[self.disk].allocatable:
            context.writer.change_disk(vg, self.disk, ())
        ReserveUnwiped({run: name for run, name in listed.items() if within([run], self.runs)}).run(context)


class RemoveDisk(_OrderStep):
    """Take a disk that is here, and empty, out of the group."""

    action = "take-out"

    def ready(self, now: Situation) -> bool:
        return not now.inventory.vg.missing_disks and waits_for_none(now, {self.order.disk})

    def describe(self, inventory: Inventory) -> str:
        return f"take {self.order.path} out of group {inventory.vg.name}"

    def run(self, context: Context) -> None:
        _note_former(context, self.order, wiped=True)
        context.writer.remove_disk(context.vg, self.order.disk)


class Finish(_OrderStep):
    def ready(self, now: Situation) -> bool:
        return all(isinstance(step, Finish) for step in now.earlier)

    def describe(self, inventory: Inventory) -> str:
        return f"end the order for {self.order.disk}"

    def run(self, context: Context) -> None:
        if recovery.cut_off_repair(context.inventory):
            context.group.passes.wake()
            raise Pending("a repair that was cut off is being completed")
        vg, order, tags = context.vg, self.order, context.inventory.tags.with_order_ended(self.order.disk)
        if order.disk not in vg.disks and order.disk != UNKNOWN_DISK:
            former = tags.former.get(order.disk)
            _note_former(context, order, wiped=bool(former and former.wiped))
            record_former(context.group)
            if order.action is Action.FORGET:
                tags = replace(tags, inherited={**tags.inherited, order.disk: order.disk_tags})
        context.writer.remove_error_devices(vg)
        spare = {run: pool for run, pool in tags.spare.items() if run.disk in vg.disks}
        context.writer.update_group(vg, replace(tags, spare=spare))
        log.info("the order to %s %s of group %s has ended", order.action, order.name, vg.name)


def _note_former(context: Context, order: Order, wiped: bool) -> None:
    former = Former(order.disk, int(time.time()), order.action, wiped, order.onto, order.path)
    context.writer.update_group(context.vg, context.inventory.tags.with_former(former))
