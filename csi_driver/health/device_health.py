"""What is wrong under a volume: with its disks, its legs or its thin pool."""

import shlex
from collections.abc import Iterator

from csi_driver.config import StorageClass
from csi_driver.health import pool_advice
from csi_driver.health.conditions import Condition
from csi_driver.health.pool_advice import PoolPart
from csi_driver.host import targets
from csi_driver.host.targets import PoolMode
from csi_driver.lvm import LogicalVolume, VolumeGroup, advice, redundancy
from csi_driver.lvm.redundancy import PartState, Redundancy
from csi_driver.metadata import group_tags, scrub_tags

# The kernel keeps up to a tenth of a pool's metadata for itself.
_METADATA_RESERVE_PERCENT = 90


def of_group(vg: VolumeGroup) -> Condition | None:
    if missing := vg.missing_disks:
        message = f"{vg.describe(missing)} {'are' if missing[1:] else 'is'} missing"
        return Condition("error", message, advice.for_missing_disks(vg, missing), "DiskMissing")
    if not vg.writable:
        return Condition(
            "error", "it is read-only", "See `vgs -o vg_permissions,vg_systemid`.", "GroupReadOnly"
        )
    return None


def of_disks(vg: VolumeGroup, lv: LogicalVolume) -> Iterator[Condition]:
    state = redundancy.examine(vg, lv)
    if dead := state.dead_disks:
        message = f"partial: {vg.describe(dead)} came back as another device, and the volume has the old one"
        in_pool = vg.holder_of(lv).is_thin_pool
        way_out = advice.FOR_DEAD_POOL if in_pool else advice.for_refresh(vg, dead)
        yield Condition("error", message, way_out, "DiskRenumbered")
    for each in state.parts:
        yield from _of_part(vg, lv, state, each)
    arrays = filter(None, (each.array for each in state.parts))
    if scrub_tags.read(vg.holder_of(lv).tags).mismatches or any(
        a.mismatches and a.action == "idle" for a in arrays
    ):
        way_out = f"Check the data, then run `headroom scrub {lv.full_name} --repair`."
        yield Condition("warning", "degraded: a scrub found that its legs differ", way_out, "LegsDiffer")
    if scrub_tags.is_unconfirmed(vg.holder_of(lv)):
        if any(each.lost and each.part.has_parity for each in state.parts):
            message = "degraded: it lost a leg before its parity was checked, so reads may be wrong"
            yield Condition("warning", message, "Bring the disk back, or check the data.", "LegsDiffer")
        elif state.active:
            yield Condition("ok", "syncing: its legs are being compared where nothing has been written yet")
    if not state.active and any(each.part.is_raid for each in state.parts):
        yield Condition("ok", "inactive: whether its legs are in sync shows once it is staged")


def _of_part(vg: VolumeGroup, lv: LogicalVolume, state: Redundancy, each: PartState) -> Iterator[Condition]:
    part, array = each.part, each.array
    legs = f"of {len(part.legs)} legs" + ("" if part.name == lv.name else f" of {part.name}")
    if missing := part.disks & state.missing_disks:
        disks, way_out = vg.describe(missing), advice.for_missing_disks(vg, missing)
        if stale := each.stale_disks:
            message = f"partial: its leg on {vg.describe(stale)} is stale, and {disks} is missing"
            yield Condition("error", message, advice.for_stale_disks(vg, stale), "DiskMissing")
        elif each.readable and redundancy.is_halted(vg, each):
            message = f"partial: it was not in sync, and the kernel will not start it without {disks}"
            yield Condition("error", message, advice.FOR_HALTED_ARRAY, "DiskMissing")
        elif each.readable:
            message = f"degraded: {len(each.missing)} {legs} are on a missing disk, {disks}"
            yield Condition("warning", message, way_out, "DiskMissing")
        else:
            message = f"partial: some of its data is on a missing disk, {disks}"
            yield Condition("error", message, way_out, "DiskMissing")
    if vacant := part.legs.count(()) * part.is_raid:
        message = f"{'degraded' if each.readable else 'partial'}: {vacant} {legs} have no disk"
        yield Condition(
            "warning" if each.readable else "error", message, advice.FOR_VACANT_LEG, "DiskMissing"
        )
    unused = {n for n, leg in enumerate(part.legs) if any(run.disk in state.unused_disks for run in leg)}
    if array and (dropped := (each.dropped | unused) - each.missing):
        readable = redundancy.survives(part.segment_type, len(part.legs), each.lost | dropped)
        message = f"{'degraded' if readable else 'partial'}: {len(dropped)} {legs} dropped out with a disk"
        under = {run.disk for leg in dropped for run in part.legs[leg]}
        way_out = advice.for_refresh(vg, under) if each.readable or missing else advice.FOR_DEAD_ARRAY
        yield Condition("warning" if readable else "error", message, way_out, "LegDropped")
    for disk in each.shared_disks:
        leg = next(leg for leg in reversed(part.legs) if any(run.disk == disk for run in leg))
        message = f"degraded: several {legs} are on one disk, {vg.disks[disk].name}"
        yield Condition("warning", message, advice.for_shared_disk(vg, leg, disk), "LegsShareDisk")
    if array and array.syncing:
        yield Condition("ok", f"syncing: {array.sync_percent:g}% done")
    elif array and part.misnamed:
        yield Condition("ok", "syncing: a repair was cut off, and ends once the group has all its disks")


def of_layout(lv: LogicalVolume, layout: str) -> Iterator[Condition]:
    """An administrator can take legs away. `layout` is the one that the volume was made with."""
    kind, _, count = layout.partition(":")
    legs = max((len(part.legs) for part in lv.parts if part.is_raid), default=0)
    if kind.startswith("raid") and (not legs or (kind == "raid1" and legs < int(count))):
        message = f"degraded: it was made as {layout}, and has been converted to fewer legs"
        yield Condition("warning", message, "Convert it back with `lvconvert`.", "RedundancyReduced")


def of_pool(pool: LogicalVolume, threshold: float, has_share: bool = False) -> Iterator[Condition]:
    status, name = targets.thin_pool(pool.device_name), f"thin pool {pool.name}"
    check = pool_advice.for_check(pool)
    raid = {part.name.removeprefix(pool.name) for part in pool.parts if part.is_raid}
    if raid == {"_tdata"}:  # A repair of the metadata leaves it so.
        mirror = f"On the node itself, run `lvconvert --yes --type raid1 --mirrors 1 {pool.full_name}_tmeta`."
        message = f"degraded: the metadata of {name} has no redundancy"
        yield Condition("warning", message, mirror, "RedundancyReduced")
    if status is None:
        yield Condition("ok", f"inactive: the state of {name} shows once it is activated")
    elif status.mode is PoolMode.FAILED:
        yield Condition("error", f"{name} has failed", check, "ThinPoolFailed")
    elif status.needs_check:
        yield Condition(
            "error", f"{name} is read-only: its metadata needs a check", check, "ThinPoolReadOnly"
        )
    elif status.mode is PoolMode.READ_ONLY:
        full = status.metadata_percent >= _METADATA_RESERVE_PERCENT
        cause = ": its metadata is full" if full else ""
        way_out = pool_advice.for_room(pool, "metadata", has_share) if full else check
        yield Condition("error", f"{name} is read-only{cause}", way_out, "ThinPoolReadOnly")
    elif status.mode is PoolMode.OUT_OF_SPACE:
        way_out = pool_advice.for_room(pool, "data", has_share)
        yield Condition("error", f"{name} is out of space", way_out, "ThinPoolFull")
    else:
        percents: dict[PoolPart, float] = {"data": status.data_percent, "metadata": status.metadata_percent}
        for part, percent in percents.items():
            if percent >= threshold:
                message = f"{name} is nearly full: its {part} is at {percent:g}%"
                way_out = pool_advice.for_room(pool, part, has_share)
                yield Condition("warning", message, way_out, "ThinPoolNearlyFull")


def of_class_disks(vg: VolumeGroup, lv: LogicalVolume, settings: StorageClass | None) -> Iterator[Condition]:
    """The host's dmeventd, or an administrator, can put a leg on any disk of the group."""
    tag = settings.disk_tag if settings else None
    if tag is None:
        return
    untagged = {
        uuid for part in vg.holder_of(lv).parts for uuid in part.disks if tag not in vg.disks[uuid].tags
    }
    # A replacement gets the old disk's tags only once the legs are on it.
    replacements = {order.onto for order in group_tags.of(vg).leaving.values() if tag in order.disk_tags}
    if outside := untagged - replacements - set(vg.missing_disks):
        message = f"misplaced: part of it is on {vg.describe(outside)}, without its class's tag {tag}"
        yield Condition("warning", message, _way_out(vg, lv, tag, min(outside)), "OutsideClassDisks")


def _way_out(vg: VolumeGroup, lv: LogicalVolume, tag: str, disk: str) -> str:
    path, part = vg.disks[disk].path, next(each for each in vg.holder_of(lv).parts if disk in each.disks)
    allow = f"If the class may use that disk, run `{shlex.join(('pvchange', '--addtag', tag, path))}`."
    if not part.is_raid:
        return f"{allow} If not, copy the data to a new volume."
    move = ("lvconvert", "--yes", "--replace", path, f"{vg.name}/{part.name}", f"@{tag}")
    return f"{allow} If not, run `{shlex.join(move)}` once a disk with the tag has room."
