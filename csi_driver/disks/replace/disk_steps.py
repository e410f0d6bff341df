"""Taking one step of a plan for a group's disks. Each can be cut off anywhere, and is then planned again."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import assert_never

from csi_driver import writer
from csi_driver.capacity.extents import Run, within, without
from csi_driver.disks.holders import Holder, holders_in, runs_of
from csi_driver.disks.replace import cut_repairs, move, planner, rebuild, steps
from csi_driver.disks.replace.move import Mover
from csi_driver.disks.scrub import scrub_job
from csi_driver.errors import HeadroomError, ProgramFailed, Unavailable, WrongState
from csi_driver.host import blocks, devices, locks
from csi_driver.lvm import advice, hidden, redundancy
from csi_driver.lvm.changes import activation, commands, extent_move, groups, repair
from csi_driver.lvm.model import LogicalVolume, VolumeGroup
from csi_driver.metadata import orders, volume_tags
from csi_driver.metadata.orders import Action, Former, Order
from csi_driver.node.group import Group
from csi_driver.node.inventory import Inventory
from csi_driver.node.jobs import Pending
from csi_driver.node.node import Node
from csi_driver.volumes.wipe import unwiped, wipe_job

log = logging.getLogger(__name__)

FOR_A_DYING_DISK = "If the old disk is dying, take it out of the node. The work then goes on without it"

# What is left of a step once the group is unlocked.
Afterwards = Callable[[], object] | None


@dataclass(frozen=True)
class Site:
    node: Node
    group: Group
    # What the step was planned from.
    inventory: Inventory
    mover: Mover
    stop: threading.Event

    @property
    def vg(self) -> VolumeGroup:
        return self.inventory.vg

    @property
    def holders(self) -> list[Holder]:
        return holders_in(self.inventory, self.group.classes)

    def holder_of(self, lv: LogicalVolume) -> Holder:
        return next(holder for holder in self.holders if holder.lv.name == lv.name)


def take(site: Site, step: steps.Step) -> Afterwards:
    """With the group locked."""
    match step:
        case steps.AddDisk(order):
            _join(site, order)
        case steps.Rejoin(order):
            return _rejoin(site, order)
        case steps.AwaitSync(part):
            return rebuild.follow_rebuild(site.group, site.vg, part, site.stop)
        case steps.AwaitRemoval():
            raise Pending("its own job removes it")
        case steps.Discard():
            _discard(site, step)
        case steps.Rebuild():
            return _rebuild(site, step)
        case steps.DropMissingLegs():
            _vacate(site, step)
            _record_former(site.group)
        case steps.RemoveMissingDisks(disks):
            log.info("giving up %s of group %s", site.vg.describe(disks), site.vg.name)
            repair.remove_missing_disks(site.vg)
            _record_former(site.group)
        case steps.TagDisk(disk, tags):
            repair.change_disk(site.vg, disk, tags)
        case steps.Move():
            return _move(site, step)
        case steps.WipeDisk():
            _wipe(site, step)
        case steps.RemoveDisk(order):
            _take_out(site, order)
        case steps.Finish(order):
            _finish(site, order)
        case _:
            assert_never(step)
    return None


def _join(site: Site, order: Order) -> None:
    found = [each for each in hidden.accepted() if each.uuid == order.onto and not each.in_use]
    number = devices.number_of(found[0].path) if len(found) == 1 else None
    device = devices.Scan().device(number, found[0].path) if number else None
    if device is None:
        raise Unavailable("the new disk is not here. Repeat the command with another, or add --cancel")
    # Not while a command is deciding whether that disk is in the group.
    if (lock := locks.lock_within(f"disks.{site.vg.name}", 1.0)) is None:
        raise Pending("an order is being given")
    with lock:
        groups.extend(site.vg.name, [device.node])
    blocks.flush(device.node)
    log.info("extended volume group %s with %s, in place of %s", site.vg.name, device.path, _name(order))


def _name(order: Order) -> str:
    return order.path or order.disk


def _rejoin(site: Site, order: Order) -> Afterwards:
    vg, disk = site.vg, site.vg.disks.get(order.disk)
    if disk and disk.missing and disk.is_here:
        # All at once, so that no array starts from the first of them alone.
        plan = planner.plan(site.inventory, site.group.classes)
        back = [step.order for step in plan.steps if isinstance(step, steps.Rejoin)]
        restore(vg, [each for each in back if each.disk in vg.missing_disks and vg.disks[each.disk].is_here])
        return None
    parts = rebuild.take_legs_back(site.inventory, site.holders, order.disk) if disk and disk.is_here else []

    def afterwards() -> None:
        if rebuild.await_idle(vg, parts, site.stop):
            with site.group.lock.held():
                commands.retag_group(vg, order.tags(), set())

    return afterwards


def restore(vg: VolumeGroup, back: list[Order]) -> None:
    """What `--lose` has named has its data again."""
    if rivals := [order.disk for order in back if redundancy.is_rival(vg, order.disk)]:
        raise WrongState(advice.for_rival_disks(vg, rivals))
    if named := {tag for order in back for tag in order.tags() - replace(order, lose=frozenset()).tags()}:
        commands.retag_group(vg, named, set())
    log.info("taking %s back into group %s", vg.describe(order.disk for order in back), vg.name)
    repair.restore_disks(vg, (order.disk for order in back))


def _list_what_is_freed(site: Site, holder: Holder | None, freed: Iterable[Run]) -> None:
    """Before a step frees extents. On a leaving disk that is all of ours, listed in one go. Those on a
    missing one are listed too, as it may return."""
    leaving = orders.leaving(site.vg.tags)
    runs = {run for each in site.holders if not each.is_foreign for run in each.runs if run.disk in leaving}
    unwiped.note_runs(site.vg, runs, unwiped.NO_CLASS)
    if holder:
        elsewhere = {run for run in freed if run.disk not in leaving}
        unwiped.note_runs(site.vg, elsewhere, holder.class_name or unwiped.NO_CLASS)


def _discard(site: Site, step: steps.Discard) -> None:
    holder, going = site.holder_of(step.lv), (step.lv, *step.dependents)
    users = [lv for lv in going if not lv.is_thin_pool]
    if not wipe_job.being_read(site.node).isdisjoint(volume.id for volume in holder.volumes):
        raise Pending("a copy reads it")
    if activation.in_use(users):
        raise (WrongState if step.lost else Pending)(f"{holder.name} is in use. Stop its users")
    for bearer, listed in unwiped.lists(site.inventory):
        if bearer in going:
            commands.retag_group(site.vg, set(), {volume_tags.unwiped_tag(*each) for each in listed.items()})
    _list_what_is_freed(site, holder, (run for lv in going for run in runs_of(lv)))
    why = "which has no copy left" if step.lost else "which cannot be wiped as a whole"
    log.warning("removing %s, %s", ", ".join([holder.name, *(lv.name for lv in step.dependents)]), why)
    writer.remove_partial(site.vg, step.lv, bool(step.dependents))
    site.group.cache.catch_up()


def _rebuild(site: Site, step: steps.Rebuild) -> Afterwards:
    vg, part, holder = site.vg, step.part, site.holder_of(step.lv)
    state = rebuild.started(vg, step.lv, part.name, refreshing=not step.failing)
    if state.array and state.array.is_busy and state.array.syncing:  # LVM would refuse.
        return lambda: rebuild.await_idle(vg, [part.name], site.stop)
    if not redundancy.survives(part.segment_type, len(part.legs), state.lost | {step.leg}):
        raise WrongState(f"{holder.name} has too few legs in sync to rebuild one")
    # LVM chooses which of the missing legs it replaces.
    lost = (run for number in {step.leg, *state.missing} for run in part.legs[number])
    _list_what_is_freed(site, holder, lost)
    if (tag := orders.rebuilding_tag(part.name)) not in vg.tags:
        commands.retag_group(vg, set(), {tag})
    log.info("rebuilding a leg of %s on %s", holder.name, vg.describe({run.disk for run in step.target}))
    try:
        repair.rebuild(vg, step.lv, part, step.target, step.failing)
    except ProgramFailed as error:
        raise WrongState(f"cannot rebuild a leg of {holder.name}: {error}") from error
    if without(step.target, runs_of(site.group.cache.require().vg.volumes[step.lv.name])):
        raise WrongState(f"LVM did not rebuild {holder.name} where it was told")
    return None


def _vacate(site: Site, step: steps.DropMissingLegs) -> None:
    vg, missing = site.vg, set(site.vg.missing_disks)
    at_stake = [(each, part) for each in site.holders for part in each.lv.parts if part.is_raid]
    at_stake = [(holder, part) for holder, part in at_stake if part.disks & missing]
    for holder, part in at_stake:
        if not rebuild.started(vg, holder.lv, part.name, refreshing=True).readable:
            raise WrongState(f"{holder.name} has too few legs in sync to give one up")
        freed = (run for leg in part.legs if redundancy.is_missing(leg, missing) for run in leg)
        _list_what_is_freed(replace(site, inventory=site.group.cache.require()), holder, freed)
    if any(order.action is not Action.FORGET for order in orders.leaving(vg.tags).values()):
        tags = {volume_tags.reuse_tag(run, leg) for leg, runs in step.freed.items() for run in runs}
        if tags - vg.tags:
            commands.retag_group(vg, set(), tags)
    repair.remove_partial_spare(vg)
    now = site.group.cache.read(fresh=True)
    if now is None or set(now.vg.missing_disks) != missing or any(now.vg.disks[d].is_here for d in missing):
        raise Pending("a disk has come or gone")
    log.info("giving up the legs on %s of group %s", vg.describe(missing), vg.name)
    try:
        repair.vacate(vg)
    except ProgramFailed:
        after = site.group.cache.require().vg
        if any(part.is_raid and part.disks & missing for lv in after.volumes.values() for part in lv.parts):
            raise


def _move(site: Site, step: steps.Move) -> Afterwards:
    holder = site.holder_of(step.lv) if step.lv else None
    name = holder.name if holder else step.part.name
    if move.has_remnants(site.vg):
        raise Pending("a pvmove is being cleared up")
    if move.is_unfinished(site.vg):
        move.finish_piece(site.group)
        return None
    try:
        if step.lv:
            rebuild.started(site.vg, step.lv, step.part.name, refreshing=True)
        else:
            repair.remove_placeholders(site.vg)
        _list_what_is_freed(site, None, ())
        return site.mover.move_piece(site.vg, step)
    except extent_move.Unreadable as error:
        if step.lv and step.part.is_raid and step.part.name not in site.mover.scrubbed:
            site.mover.scrubbed.add(step.part.name)
            log.warning("%s, so %s is scrubbed, which rewrites bad sectors from its other legs", error, name)
            return partial(scrub_job.read_all, site.group, step.lv.name, step.part.name, site.stop)
        raise WrongState(f"cannot move {name}: {error}. {FOR_A_DYING_DISK}") from error
    except HeadroomError as error:
        raise WrongState(f"cannot move {name}: {error}") from error


def _wipe(site: Site, step: steps.WipeDisk) -> None:
    if move.is_unfinished(site.vg):  # Its detour may still write there.
        move.finish_piece(site.group)
        return
    if not site.vg.disks[step.disk].allocatable:
        repair.change_disk(site.vg, step.disk)
    for bearer, listed in unwiped.lists(site.inventory):
        if due := {run: name for run, name in listed.items() if within([run], step.runs)}:
            unwiped.reserve(site.node, site.group, bearer, due)


def _take_out(site: Site, order: Order) -> None:
    _note_former(site.vg, order, wiped=True)
    repair.take_out(site.vg, order.disk)


def _note_former(vg: VolumeGroup, order: Order, wiped: bool) -> None:
    known = orders.read_former(vg.tags)
    others = [each for each in known.values() if each.disk != order.disk]
    dropped = {*known.values()} - {*others[1 - orders.MAX_FORMER :]}
    former = Former(order.disk, int(time.time()), order.action, wiped, order.onto, order.path)
    if {each.tag for each in dropped} != {former.tag}:
        commands.retag_group(vg, {each.tag for each in dropped}, {former.tag})


def _record_former(group: Group) -> None:
    vg = group.cache.require().vg
    with suppress(WrongState):  # A node need not have a place for records.
        group.record.set_former(orders.leaving(vg.tags).keys() - {orders.UNKNOWN_DISK}, vg.disks.keys())


def _finish(site: Site, order: Order) -> None:
    if cut_repairs.next_of(site.inventory):
        site.group.passes.wake()
        raise Pending("a repair that was cut off is being completed")
    vg, old = site.vg, orders.tags_to_end(site.vg.tags, order.disk)
    if order.disk not in vg.disks and order.disk != orders.UNKNOWN_DISK:
        former = orders.read_former(vg.tags).get(order.disk)
        _note_former(vg, order, wiped=bool(former and former.wiped))
        _record_former(site.group)
        if order.action is Action.FORGET:  # For the disk that replaces it later.
            old -= orders.inherited_tags(order.disk, order.disk_tags)
    repair.remove_placeholders(vg)
    old |= {
        volume_tags.spare_tag(*each)
        for each in volume_tags.read_spare(vg.tags).items()
        if each[0].disk not in vg.disks
    }
    commands.retag_group(vg, old, set())
    log.info("the order to %s %s of group %s has ended", order.action, _name(order), vg.name)
