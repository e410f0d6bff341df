"""The kernel's arrays: asking how they are, getting their legs up to date, and waiting for that."""

from collections.abc import Iterable
from dataclasses import dataclass

from csi_driver.capacity import per_disk
from csi_driver.engine import Writer
from csi_driver.host import mapper, targets
from csi_driver.lvm import LogicalVolume, VolumeGroup, device_name, redundancy
from csi_driver.lvm.redundancy import PartState
from csi_driver.metadata import group_tags
from csi_driver.metadata.volume_tags import own_tags
from csi_driver.waiting import Stop

LOOK_SECONDS = 0.25


def state_of(vg: VolumeGroup, lv: LogicalVolume, part: str) -> PartState:
    return next(each for each in redundancy.examine(vg, lv).parts if each.part.name == part)


def started(writer: Writer, vg: VolumeGroup, lv: LogicalVolume, part: str, refreshing: bool) -> PartState:
    """Activate the array, since only then does it show which legs are in sync."""
    state = redundancy.examine(vg, lv)
    if not state.active:
        writer.deactivate_strays(vg, lv)
        writer.activate(vg, lv)
    elif refreshing and state.needs_refresh and state.readable:
        refresh(writer, vg, lv)
    return state_of(vg, lv, part)


def refresh(writer: Writer, vg: VolumeGroup, lv: LogicalVolume) -> None:
    writer.open_lv(vg, lv)
    if lv.is_thin_pool and redundancy.examine(vg, lv).needs_refresh:
        # LVM does not refresh an idle pool's legs, but does so with any volume in it.
        volumes = [each for each in vg.volumes.values() if each.pool == lv.name and own_tags(each.tags)]
        if first := max(volumes, key=lambda each: mapper.is_live(each.device_name), default=None):
            writer.open_lv(vg, first)
        elif not any(each.pool == lv.name for each in vg.volumes.values()):
            writer.deactivate(lv)
            writer.activate(vg, lv)


def await_idle(vg: VolumeGroup, parts: Iterable[str], stop: Stop) -> None:
    """Until none of these arrays is syncing."""
    for part in parts:
        while (array := targets.raid(device_name(vg.name, part))) and array.is_busy and array.syncing:
            stop.sleep(LOOK_SECONDS)


def unsynced_bytes(vg: VolumeGroup, names: set[str]) -> int:
    total = 0.0
    for part in (part for lv in vg.volumes.values() for part in lv.parts if part.name in names):
        if part.is_raid and (array := targets.raid(device_name(vg.name, part.name))) and array.syncing:
            extents = max(per_disk(leg).total() for leg in part.legs)
            total += extents * vg.extent_bytes * (1 - array.sync_percent / 100)
    return round(total)


@dataclass(frozen=True)
class Observed:
    """What a plan needs beyond LVM's metadata."""

    # By part and number, the legs that the kernel has dropped.
    failing: frozenset[tuple[str, int]] = frozenset()
    # The logical volumes that have too few legs left, counting those that are dropped or being rebuilt.
    unreadable: frozenset[str] = frozenset()
    # Those of them that could be read from a stale leg.
    stale: frozenset[str] = frozenset()


def observe(vg: VolumeGroup) -> Observed:
    leaving, refused = group_tags.of(vg).leaving.keys(), group_tags.of(vg).halted
    failing, unreadable, stale = set(), set(), set()
    for lv in vg.volumes.values():
        if any(part.is_raid and not leaving.isdisjoint(part.disks) for part in lv.parts):
            state = redundancy.examine(vg, lv)
            failing |= {(each.part.name, leg) for each in state.parts for leg in each.dropped}
            # A leg on a disk that has returned is about to be taken back.
            halted = not state.active and state.missing_disks and any(p.name in refused for p in lv.parts)
            is_back = any(vg.disks[disk].is_here for disk in state.missing_disks)
            if (halted or not state.readable) and not is_back:
                unreadable.add(lv.name)
            if state.stale_disks:
                stale.add(lv.name)
    return Observed(frozenset(failing), frozenset(unreadable), frozenset(stale))
