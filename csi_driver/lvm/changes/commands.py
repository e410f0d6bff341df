"""The LVM commands that change something. Each that suspends a live volume or pool has its guard here."""

import re
from collections.abc import Iterable, Sequence, Set
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Literal

from csi_driver.capacity import Layout, Placement, Run, merged, per_disk
from csi_driver.errors import ProgramFailed, WrongState
from csi_driver.host import targets
from csi_driver.host.programs import run_hot
from csi_driver.lvm.changes import guard, syncs
from csi_driver.lvm.changes.run import change
from csi_driver.lvm.model import (
    SNAPSHOT_CHUNK_BYTES,
    LogicalVolume,
    Part,
    Scope,
    VolumeGroup,
    device_name,
    escaped,
)
from csi_driver.lvm.runner import rows

# With `partial`, LVM fills what is missing with errors, and does not ask whether enough is left.
Mode = Literal["degraded", "partial"]
# LVM would start a process that finishes any pvmove under the volume, unchecked. See `extent_move`.
_NO_POLL = "--poll=n"
# See `disks/autoactivation.py`. `lvcreate` refuses it for a RAID or thin volume, and for a snapshot.
_NOT_AT_BOOT = "--setautoactivation=n"
# Below this, the kernel's own floor on the rate of a sync would win over a ceiling.
_KERNEL_FLOOR_KIB = 1000
_MADE_TWICE = re.compile(r'File exists\s+Failed to process message "create_(?:thin|snap) (\d+)')


def create_thick(
    group: VolumeGroup,
    name: str,
    tags: Set[str],
    layout: Layout,
    placement: Placement,
    active: bool = False,
    sync_rate: int = 0,
    in_sync: bool = False,
    not_at_boot: bool = False,
) -> None:
    """Build a volume on exactly these extents. Given them all at once, LVM would deal them out its own
    way, and can put one disk into two legs; given one run for each leg, it has no choice. With `active`
    it is activated where that needs no further command. An array that is `in_sync` gets no first sync."""
    first, *rest = placement.steps()
    # LVM takes ranges that touch for two, and would start the leg in the longer.
    legs = zip(placement.metadata, first, strict=True)
    runs = [run for metadata, data in legs for run in merged((*metadata, data))]
    extents = first[0].length * layout.data_legs
    is_final = active and not rest
    # `--nosync` has an effect only on an array that the same command activates.
    activation = f"--activate={'y' if is_final or in_sync else 'n'}"
    flags = (*layout.flags, f"--extents={extents}", activation, "--zero=n", "--wipesignatures=n")
    paced = _rate_flags(sync_rate) if sync_rate and layout.metadata_extents else ()
    at_boot = (_NOT_AT_BOOT,) if not_at_boot and not layout.metadata_extents else ()
    where = ("--alloc=normal", group.name, *group.ranges(runs))
    _create(group.scope, name, tags, *flags, *paced, *at_boot, *["--nosync"] * in_sync, *where)
    if not in_sync:
        extend_thick(group, name, layout, rest)
        return
    syncs.unmark(group, name)
    if not is_final:
        with guard.resuming_after_a_failure(group.scope, group.name, name):
            extend_thick(group, name, layout, rest, in_sync=name)
        change(group.scope, "lvchange", "--activate=n", f"{group.name}/{name}")


def extend_thick(
    group: VolumeGroup, name: str, layout: Layout, steps: Iterable[Sequence[Run]], in_sync: str = ""
) -> None:
    """`in_sync` names the array, if its legs agree both where it is and where it grows."""
    for step in steps:
        _extend(group, name, step[0].length * layout.data_legs, step)
        if in_sync:
            syncs.skip_growth(group, in_sync)


def create_on(group: VolumeGroup, name: str, tags: Set[str], runs: Sequence[Run]) -> None:
    """An inactive linear volume on exactly these extents, whose contents stay as they are."""
    flags = ("--type=linear", f"--extents={per_disk(runs).total()}", "--activate=n", "--zero=n")
    where = ("--alloc=normal", group.name, *group.ranges(runs))
    _create(group.scope, name, tags, *flags, "--wipesignatures=n", _NOT_AT_BOOT, *where)


def create_thin(group: VolumeGroup, name: str, tags: Set[str], layout: Layout, size_bytes: int) -> None:
    flags = (*layout.flags, f"--virtualsize={size_bytes}b", "--wipesignatures=n")
    with _telling(group.scope, group.name, pool=layout.name.partition(":")[2]):
        _create(group.scope, name, tags, *flags, group.name)


def extend_thin(volume: LogicalVolume, size_bytes: int) -> None:
    change_volume(volume, "lvextend", "--yes", f"--size={size_bytes}b", volume.full_name)


def create_thin_pool(group: VolumeGroup, name: str, size_bytes: int, disks: Iterable[str]) -> None:
    paths = (escaped(group.disks[disk].path) for disk in disks)
    extents = -(-size_bytes // group.extent_bytes)
    _create(
        group.scope, name, set(), "--type=thin-pool", f"--extents={extents}", "--zero=y", group.name, *paths
    )


def join_thin_pool(
    group: VolumeGroup, data: str, metadata: str, chunk_bytes: int, spare: Sequence[Run]
) -> None:
    """Turn two inactive volumes into an inactive pool of the first one's name and tags. LVM wipes the
    metadata. It makes the group's spare on exactly these extents; given none, it leaves the spare alone."""
    flags = ("--type=thin-pool", f"--chunksize={chunk_bytes >> 10}k", "--zero=y", "--discards=passdown")
    parts = (f"--poolmetadata={group.name}/{metadata}", f"{group.name}/{data}")
    with_spare = f"--poolmetadataspare={'y' if spare else 'n'}"
    change(group.scope, "lvconvert", "--yes", *flags, with_spare, *parts, *group.ranges(spare))


def snapshot_thin(origin: LogicalVolume, name: str, tags: Set[str]) -> None:
    with guard.freezable(origin):
        _create(origin.scope, name, tags, "--snapshot", "--setactivationskip=y", origin.full_name)


def snapshot_thick(
    group: VolumeGroup, origin: LogicalVolume, name: str, tags: Set[str], runs: list[Run]
) -> None:
    size = f"--extents={per_disk(runs).total()}"
    flags = ("--snapshot", f"--chunksize={SNAPSHOT_CHUNK_BYTES >> 10}k", size)
    with guard.freezable(origin):
        _create(group.scope, name, tags, *flags, "--alloc=normal", origin.full_name, *group.ranges(runs))


def extend_snapshot(group: VolumeGroup, name: str, runs: list[Run]) -> None:
    _extend(group, name, per_disk(runs).total(), runs)


def split_snapshot(snapshot: LogicalVolume) -> None:
    """Turn a classic snapshot into a plain volume, whose contents are the chunks that it had saved."""
    change_volume(snapshot, "lvconvert", "--yes", "--splitsnapshot", snapshot.full_name)


def remove(volume: LogicalVolume, partial: bool = False) -> None:
    """With `partial`, a classic snapshot's active origin is reloaded even though a disk is missing."""
    overrides = 'activation{activation_mode="partial"}' * partial
    with _removing(volume):
        try:
            change(volume.scope, "lvremove", "--yes", volume.full_name, overrides=overrides)
        except ProgramFailed as error:
            if not _undo_cut_off_create(volume, error):
                raise
            change(volume.scope, "lvremove", "--yes", volume.full_name)


def remove_without_discards(volume: LogicalVolume) -> None:
    """For a linear volume whose extents must keep what they hold."""
    change(volume.scope, "lvremove", "--yes", volume.full_name, overrides="devices{issue_discards=0}")


def _undo_cut_off_create(volume: LogicalVolume, error: ProgramFailed) -> bool:
    """LVM has a pool make a volume, and then notes that it has. Cut off between the two, it asks again before
    every later change, and the pool refuses. False unless the volume that it asks for is this one."""
    again = _MADE_TWICE.search(error.stderr)
    if not (again and volume.is_thin and again[1] == _field(volume.scope, volume.full_name, "thin_id")):
        return False
    pool = f"{device_name(volume.group, volume.pool)}-tpool"
    run_hot("dmsetup", "message", pool, "0", f"delete {again[1]}")
    return True


def remove_with_dependents(volume: LogicalVolume) -> None:
    """A thin pool with all its volumes, or an origin with its snapshots, even if it is partial."""
    with _removing(volume):
        change(volume.scope, "lvremove", "--yes", "--force", volume.full_name)


def retag(volume: LogicalVolume, old: Set[str], new: Set[str], not_at_boot: bool = False) -> None:
    if old != new:
        _set(volume, *_tag_flags(old, new), *[_NOT_AT_BOOT] * not_at_boot)


def _set(volume: LogicalVolume, *flags: str) -> None:
    change_volume(volume, "lvchange", *flags, volume.full_name, suspends=False)


def set_autoactivation(volume: LogicalVolume, on: bool) -> None:
    _set(volume, f"--setautoactivation={'y' if on else 'n'}")


def rename(volume: LogicalVolume, name: str) -> None:
    change_volume(volume, "lvrename", volume.group, volume.name, name)


def retag_group(group: VolumeGroup, old: Set[str], new: Set[str]) -> None:
    change(group.scope, "vgchange", *_tag_flags(old, new), group.name)


def commit_unchanged(group: VolumeGroup) -> None:
    """LVM commits even if the group has no such tag."""
    retag_group(group, {"headroom.none"}, set())


def activate(volume: LogicalVolume, mode: Mode = "degraded") -> None:
    _set(volume, "--yes", "--activate=y", "--ignoreactivationskip", f"--activationmode={mode}", _NO_POLL)


def deactivate(volume: LogicalVolume) -> None:
    _set(volume, "--activate=n")


def refresh(volume: LogicalVolume, mode: Mode = "degraded") -> None:
    change_volume(volume, "lvchange", "--refresh", f"--activationmode={mode}", _NO_POLL, volume.full_name)


def reload_array(volume: LogicalVolume, part: str) -> None:
    """Make the kernel set an active volume's RAID array up anew. LVM does that only for a changed table, so
    a harmless setting is changed, and changed back."""
    if syncs.reload(volume.scope, volume.group, part):
        return
    name = f"{volume.group}/{part}"
    rate = int(_field(volume.scope, name, "raid_min_recovery_rate") or 0)
    for each in (rate - 1 if rate else 1, rate):
        with guard.suspendable(volume), guard.at_rest(volume.device_name):
            change(volume.scope, "lvchange", f"--minrecoveryrate={each}k", name)


def _field(scope: Scope, full_name: str, field: str) -> str:
    (row,) = rows(scope, "lvs", f"--options={field}", full_name)
    return row[field]


def _rate_flags(rate: int) -> tuple[str, ...]:
    """For a ceiling in bytes a second on each leg, or none for zero."""
    kib = rate >> 10
    return f"--minrecoveryrate={kib * (kib < _KERNEL_FLOOR_KIB)}k", f"--maxrecoveryrate={kib}k"


def set_sync_rate(lv: LogicalVolume, part: Part, rate: int) -> None:
    """This reloads an active array, which ends a scrub, and takes dropped legs back."""
    with guard.suspendable(lv), guard.at_rest(lv.device_name):
        change(lv.scope, "lvchange", *_rate_flags(rate), f"{lv.group}/{part.name}")


def start_scrub(lv: LogicalVolume, part: Part, action: str) -> None:
    change_volume(lv, "lvchange", f"--syncaction={action}", f"{lv.group}/{part.name}", suspends=False)


def _create(scope: Scope, name: str, tags: Set[str], *arguments: str) -> None:
    change(scope, "lvcreate", "--yes", f"--name={name}", *_tag_flags(set(), tags), *arguments)


def _extend(group: VolumeGroup, name: str, extents: int, runs: Iterable[Run]) -> None:
    """The name is that of a volume, of a pool's part, or of a volume that is too new to be in `group`."""
    lv = group.volumes.get(name) or group.volumes.get(name.removesuffix("_tmeta").removesuffix("_tdata"))
    flags = ("--yes", "--alloc=normal", f"--extents=+{extents}")
    with ExitStack() as guards:
        if lv:
            guards.enter_context(guard.suspendable(lv))
            guards.enter_context(guard.at_rest(lv.device_name))
            parts = (each for each in lv.parts if each.name in (name, f"{name}_tdata"))
            arrays = (
                targets.raid(device_name(group.name, it.name)) for it in parts if it.segment_type != "raid1"
            )
            if any(
                array and array.dropped for array in arrays
            ):  # Linux would refuse parity, and panic for a raid10.
                raise WrongState(f"{lv.full_name} can grow once its lost leg has been rebuilt")
        change(group.scope, "lvextend", *flags, f"{group.name}/{name}", *group.ranges(runs))


def change_volume(lv: LogicalVolume, command: str, *arguments: str, suspends: bool = True) -> None:
    """Only a command that is known to suspend nothing goes without the guard."""
    with guard.suspendable(lv) if suspends else nullcontext():
        change(lv.scope, command, *arguments)


def _telling(scope: Scope, group: str, pool: str) -> AbstractContextManager[None]:
    """LVM suspends a pool to tell it of a volume that comes or goes, but writes no filesystem out."""
    return guard.resuming_after_a_failure(scope, group, pool)


def _removing(lv: LogicalVolume) -> AbstractContextManager[None]:
    if lv.is_classic_snapshot:
        return guard.suspendable(lv)
    return _telling(lv.scope, lv.group, lv.pool) if lv.is_thin else nullcontext()


def _tag_flags(old: Set[str], new: Set[str]) -> list[str]:
    return [f"--deltag={tag}" for tag in sorted(old - new)] + [f"--addtag={tag}" for tag in sorted(new - old)]
