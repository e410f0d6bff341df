"""Getting a working device for a volume, whatever has happened to its disks."""

import logging
import re
import threading

from csi_driver.capacity import within
from csi_driver.errors import Busy, ProgramFailed, Unavailable, WrongState
from csi_driver.host import mapper
from csi_driver.lvm import advice, redundancy, stale_legs
from csi_driver.lvm.changes import commands, syncs
from csi_driver.lvm.model import LogicalVolume, VolumeGroup
from csi_driver.lvm.redundancy import Redundancy
from csi_driver.lvm.usage import Incomplete, in_use

log = logging.getLogger(__name__)

_ARRAY_REFUSED = re.compile("reload ioctl on .* failed: Input/output error")
_ARRAY_INVALID = re.compile("reload ioctl on .* failed: Invalid argument")
_TOO_MANY_DROPPED = "more legs have dropped out than it survives"
_restarting = threading.Lock()


def open_device(vg: VolumeGroup, lv: LogicalVolume) -> mapper.Mapping:
    """Activate the volume, or refresh it if one of its disks has come back."""
    state = _readable(vg, lv)
    if lv.is_classic_snapshot:
        # LVM activates the two together, and only by way of the origin if that is degraded.
        open_device(vg, vg.volumes[lv.origin])
    if state.dead_disks and vg.holder_of(lv).is_thin_pool:
        _restart_pool(vg, vg.holder_of(lv))
        state = redundancy.examine(vg, lv)
    if _device(lv) is None:
        activate(vg, lv)
        # A thin volume's pool may have been active before.
        state = redundancy.examine(vg, lv)
    if state.needs_refresh:
        try:
            refresh(vg, lv)
        except ProgramFailed as error:
            if not all(part.array for part in state.parts):
                raise
            # One that has skipped a sync gets a new table, which the kernel refuses with too few legs.
            if not state.readable and not _ARRAY_REFUSED.search(error.stderr):
                raise
            log.warning("%s stays degraded, as it cannot be refreshed: %s", lv.full_name, error)
        if not redundancy.examine(vg, lv).readable:
            raise Incomplete(f"{lv.full_name} is partial: {_TOO_MANY_DROPPED}. {advice.FOR_DEAD_ARRAY}")
    if device := _device(lv):
        return mapper.with_node(device)
    raise Unavailable(f"LVM activated {lv.full_name}, but the kernel has no such device")


def open_for_sole_use(vg: VolumeGroup, lv: LogicalVolume) -> mapper.Mapping:
    """`open_device` for a caller who knows that no other is about to open the volume. An array that has had
    errors on its last leg takes no dropped leg back until it is started anew, which changes its number."""
    device = open_device(vg, lv)
    state = redundancy.examine(vg, lv)
    if lv.segment_type.startswith("raid") and state.needs_refresh and not state.missing_disks:
        has_snapshots = any(other.origin == lv.name for other in vg.volumes.values())
        if not has_snapshots and not in_use([lv]):
            log.info("starting %s anew", lv.full_name)
            commands.deactivate(lv)
            return open_device(vg, lv)
    return device


def activate(vg: VolumeGroup, lv: LogicalVolume) -> None:
    """Activate the volume if all of its data is here, be it on fewer legs."""
    state = _readable(vg, lv)
    holder = vg.holder_of(lv)
    _refuse_rivals(vg, holder, state)
    for pvmove in (each for each in vg.pvmoves if each.atomic and each.source[0].disk in state.missing_disks):
        # Without its source, the kernel would read from the unfinished copy.
        if within(pvmove.source, (*holder.runs, *holder.inner_runs)):
            raise Busy(f"{lv.full_name} can be activated once the move {pvmove.name} has been undone")
    # LVM does not work out whether a thin pool on RAID has enough legs, and refuses it as `degraded`.
    in_pool = bool(state.missing_disks) and vg.holder_of(lv).is_thin_pool
    try:
        commands.activate(lv, "partial" if in_pool else "degraded")
    except ProgramFailed as error:
        parity = any(part.part.has_parity for part in state.parts)
        refused = parity and _ARRAY_REFUSED.search(error.stderr)
        if refused and not state.missing_disks:
            raise Incomplete(
                f"the kernel does not start {lv.full_name}, as when {_TOO_MANY_DROPPED}. "
                + advice.FOR_DEAD_ARRAY
            ) from error
        if refused:
            raise Incomplete(
                f"{lv.full_name} was not in sync, as in its first sync or after a power cut, and the kernel "
                f"will not start it without {vg.describe(state.missing_disks)}. {advice.FOR_HALTED_ARRAY}"
            ) from error
        if state.missing_disks and _ARRAY_INVALID.search(error.stderr):
            raise Incomplete(
                f"the kernel does not start {lv.full_name} without {vg.describe(state.missing_disks)}, "
                "as when its other legs were still being rebuilt. Bring that back"
            ) from error
        raise
    redundancy.parts_of(vg, holder)  # Before anything is written, the legs that will miss it are on record.


def _refuse_rivals(vg: VolumeGroup, holder: LogicalVolume, state: Redundancy) -> None:
    """LVM hands the kernel every leg whose disk is here, even if it still calls that disk missing."""
    for each in (part for part in state.parts if part.stale):
        if rivals := redundancy.rival_disks(vg, holder, each.part):
            raise WrongState(f"{holder.full_name} is not started: {advice.for_rival_disks(vg, rivals)}")


def refresh(vg: VolumeGroup, lv: LogicalVolume) -> None:
    """Point an active volume at its disks as they are now, and take back the legs that were dropped.
    A pool's legs are refreshed along with any of its thin volumes."""
    # With too few legs left, the kernel would start again from a dropped leg, and so from old data.
    state = _readable(vg, lv)
    _refuse_rivals(vg, vg.holder_of(lv), state)
    log.info("refreshing %s", lv.full_name)
    if any(part.dropped for part in state.parts):
        guard_raid10(vg.holder_of(lv))
    # An array that has skipped a sync gets a new table. The kernel sets that up while the leg still has
    # its old device, and so takes the leg back only the second time.
    is_new = any(syncs.has_skipped(vg, each.part.name) for each in state.parts)
    for _ in range(1 + (is_new and bool(state.unused_disks))):
        commands.refresh(lv, "partial" if state.missing_disks else "degraded")


def guard_raid10(lv: LogicalVolume) -> None:
    """A raid10 that has grown while active keeps its old geometry in the kernel, and Linux 6.12 panics when
    it takes a dropped leg back. So it is set up anew after growth, and before such a refresh."""
    for part in lv.parts:
        if part.segment_type == "raid10" and part.name in (lv.name, f"{lv.name}_tdata"):
            commands.reload_array(lv, part.name)


def _restart_pool(vg: VolumeGroup, pool: LogicalVolume) -> None:
    """A refresh would make the pool commit to its dead device, fail, and stay suspended."""
    with _restarting:
        state = redundancy.examine(vg, pool)
        if not state.dead_disks:  # Another call was first.
            return
        active = [lv for lv in vg.volumes.values() if lv.pool == pool.name and _device(lv)]
        if in_use(active):
            raise Incomplete(
                f"{vg.describe(state.dead_disks)} came back as another device, and thin pool {pool.name} "
                f"has the old one. {advice.FOR_DEAD_POOL}"
            )
        log.info("starting thin pool %s anew", pool.full_name)
        for lv in (*active, pool):
            commands.deactivate(lv)
        for lv in (pool, *active):
            activate(vg, lv)


def remove(vg: VolumeGroup, lv: LogicalVolume) -> None:
    """Remove a volume, even with a disk missing. Its extents are freed as they are."""
    if not lv.is_classic_snapshot:
        _remove_error_devices(lv)
        commands.remove(lv)
        for part in (part for part in lv.parts if part.is_raid):
            stale_legs.write(lv, part, stale_legs.Stale())
        return
    origin = vg.volumes[lv.origin]
    if any(part.array for part in redundancy.examine(vg, origin).parts):
        # LVM reloads the origin, which is a refresh.
        _refuse_rivals(vg, origin, _readable(vg, origin))
    commands.remove(lv, partial=bool(vg.missing_disks))


def _remove_error_devices(lv: LogicalVolume) -> None:
    """LVM fills in for a missing leg with error devices, and forgets them once the disk is back."""
    for number, leg in enumerate(lv.legs if lv.segment_type.startswith("raid") else ()):
        segments = [
            f"rmeta_{number}-missing_0",
            *(f"rimage_{number}-missing_{n}" for n in range(len(leg) - 1)),
        ]
        for name in (f"{lv.device_name}_{segment}_0" for segment in segments):
            if mapper.open_count(name) == 0:
                mapper.remove(name)


def _readable(vg: VolumeGroup, lv: LogicalVolume) -> Redundancy:
    state = redundancy.examine(vg, lv)
    if state.missing_disks and state.stale_disks:
        raise Incomplete(
            f"{lv.full_name} is partial: its leg on {vg.describe(state.stale_disks)} is stale, and "
            f"{vg.describe(state.missing_disks)} is missing. {advice.for_stale_disks(vg, state.stale_disks)}"
        )
    if state.missing_disks and not state.readable:
        disks = vg.describe(state.missing_disks)
        way_out = advice.for_missing_disks(vg, state.missing_disks)
        raise Incomplete(
            f"{lv.full_name} is partial: some of its data is on {disks}, which is missing. {way_out}"
        )
    return state


def _device(lv: LogicalVolume) -> mapper.Mapping | None:
    device = mapper.by_name(lv.device_name)
    # That of a thin pool which is in use has an ending.
    is_it = device and device.uuid.removesuffix("-pool") == lv.device_uuid and device.size_bytes
    return device if is_it else None
