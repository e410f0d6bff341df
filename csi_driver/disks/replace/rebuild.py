"""Getting the kernel to bring legs up to date, and waiting for it."""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence

from csi_driver.disks.holders import Holder
from csi_driver.errors import HeadroomError, WrongState
from csi_driver.host import mapper, targets
from csi_driver.lvm import redundancy
from csi_driver.lvm.changes import activation, commands, repair
from csi_driver.lvm.model import LogicalVolume, VolumeGroup, device_name
from csi_driver.lvm.redundancy import PartState
from csi_driver.metadata import orders
from csi_driver.metadata.volume_tags import own_tags
from csi_driver.node.group import Group
from csi_driver.node.inventory import Inventory

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.25


def state_of(vg: VolumeGroup, lv: LogicalVolume, part: str) -> PartState:
    return next(each for each in redundancy.examine(vg, lv).parts if each.part.name == part)


def started(vg: VolumeGroup, lv: LogicalVolume, part: str, refreshing: bool) -> PartState:
    """Activate the array, since only then does it show which legs are in sync."""
    state = redundancy.examine(vg, lv)
    if not state.active:
        repair.deactivate_strays(vg, lv)
        activation.activate(vg, lv)
    elif refreshing and state.needs_refresh and state.readable:
        _refresh(vg, lv)
    return state_of(vg, lv, part)


def _refresh(vg: VolumeGroup, lv: LogicalVolume) -> None:
    activation.open_device(vg, lv)
    if lv.is_thin_pool and redundancy.examine(vg, lv).needs_refresh:
        # LVM does not refresh an idle pool's legs, but does so with any volume in it.
        volumes = [each for each in vg.volumes.values() if each.pool == lv.name and own_tags(each.tags)]
        if first := max(volumes, key=lambda each: mapper.is_live(each.device_name), default=None):
            activation.open_device(vg, first)
        elif not any(each.pool == lv.name for each in vg.volumes.values()):
            commands.deactivate(lv)
            activation.activate(vg, lv)


def await_idle(vg: VolumeGroup, parts: Iterable[str], stop: threading.Event) -> bool:
    """Until none of these arrays is syncing. False if the job was stopped first."""
    for part in parts:
        while (array := targets.raid(device_name(vg.name, part))) and array.is_busy and array.syncing:
            if stop.wait(LOOK_SECONDS):
                return False
    return True


def await_sync(vg: VolumeGroup, part: str, stop: threading.Event) -> None:
    """Until this active array has ended its first sync, or the job is stopped."""
    while (array := targets.raid(device_name(vg.name, part))) is None or array.syncing:
        if array is None or array.dropped:
            raise WrongState(f"{part} has lost a leg before its first sync has ended")
        if stop.wait(LOOK_SECONDS):
            return


def follow_rebuild(group: Group, vg: VolumeGroup, part: str, stop: threading.Event) -> Callable[[], None]:
    """After a reboot a rebuild goes on only once its volume is active. Returns the wait for its end."""
    if lv := _owner_of(vg, part):
        try:
            started(vg, lv, part, refreshing=False)
        except activation.Incomplete as error:
            log.warning("the rebuild of %s cannot go on: %s", part, error)
            if (tag := orders.halted_tag(part)) not in vg.tags:
                commands.retag_group(vg, set(), {tag})

    def wait() -> None:
        if await_idle(vg, [part], stop):
            with group.lock.held():
                _end_rebuild(group.cache.require().vg, part)

    return wait


def _owner_of(vg: VolumeGroup, part: str) -> LogicalVolume | None:
    return next((lv for lv in vg.volumes.values() if part in (each.name for each in lv.parts)), None)


def _end_rebuild(vg: VolumeGroup, part: str) -> None:
    """If a further disk has gone meanwhile, the next plan deals with that."""
    if (lv := _owner_of(vg, part)) and (state := state_of(vg, lv, part)).array:
        if state.array.is_busy and state.array.syncing:
            return
        legs, leaving = state.part.legs, orders.leaving(vg.tags)
        behind = {run.disk for leg in state.dropped | state.rebuilding for run in legs[leg]} - leaving.keys()
        if behind and redundancy.survives(state.part.segment_type, len(legs), state.lost):
            _refresh(vg, lv)
            raise WrongState(
                f"the rebuild of {part} on {vg.describe(behind)} has stopped. See the kernel's log"
            )
    commands.retag_group(vg, {orders.rebuilding_tag(part)}, set())


def take_legs_back(inventory: Inventory, holders: Sequence[Holder], disk: str) -> list[str]:
    """Refresh what lies on a disk that has returned. Returns the RAID parts there. What cannot be mended
    says so in its condition."""
    vg, parts = inventory.vg, []
    for holder in holders:
        if holder.is_foreign or holder.lv.is_classic_snapshot or disk not in vg.disks_under(holder.lv):
            continue
        arrays = [part.name for part in holder.lv.parts if part.is_raid]
        state = redundancy.examine(vg, holder.lv)
        try:
            # An array that is started with a disk missing cannot tell whether its legs here are the newest.
            if state.needs_refresh or (arrays and not state.missing_disks):
                _refresh(vg, holder.lv)
        except HeadroomError as error:
            log.warning("cannot bring %s back into step: %s", holder.name, error)
        parts += arrays
    return parts
