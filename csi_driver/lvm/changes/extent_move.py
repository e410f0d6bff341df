"""Moving a run of extents to another disk while it is in use, in any layout and with no room to spare.

A placeholder volume takes the target. A detour copies the source there, and from then on writes to both. One
commit then exchanges the two. The side that the metadata names has every acknowledged write at every moment,
so a power cut needs no recovery, and the host's own LVM finds nothing to finish.
"""

from contextlib import ExitStack
from pathlib import Path

from csi_driver.capacity import Run
from csi_driver.errors import HeadroomError, Unavailable, WrongState
from csi_driver.host import blocks, detours, mapper, options, targets
from csi_driver.host.programs import within_deadline
from csi_driver.host.segments import Area
from csi_driver.lvm import lock_files
from csi_driver.lvm.changes import commands, exchange
from csi_driver.lvm.model import PLACEHOLDER, PLACEHOLDER_TAG, VolumeGroup, device_name
from csi_driver.lvm.usage import SourceUnreadable
from csi_driver.waiting import poll


def _detour_name(vg: VolumeGroup) -> str:
    return f"{mapper.DETOUR_PREFIX}{vg.uuid.replace('-', '')}"


def move(vg: VolumeGroup, part: str | None, source: Run, target: Run) -> None:
    """The part that has the source must be active, and the group have no placeholder. With no part, there is
    nothing to copy. However this ends, call `remove_detour` afterwards, and then remove the placeholder."""
    name = _detour_name(vg)
    remove_detour(vg)  # One is left only if somebody has removed its placeholder.
    if part:
        _read_through(vg, source)
    commands.create_on(vg, PLACEHOLDER, {PLACEHOLDER_TAG}, [target])
    with ExitStack() as stack:
        try:
            user = _copy(vg, part, source, target) if part else None
            lock = stack.enter_context(lock_files.exclusive(vg))
            if user and not (_is_copied(vg, source, target) and detours.carries(name, user)):
                raise Unavailable("another command reloaded the volume meanwhile")
        except (HeadroomError, OSError):
            detours.end_copy(name, on_target=False)  # At once, as writes may be held.
            raise
        exchange.exchange(vg, lock, source, target, PLACEHOLDER)
    detours.end_copy(name, on_target=True)


def _read_through(vg: VolumeGroup, source: Run) -> None:
    """After one error the copy refuses all reads of what it has not reached, so it is spared a known one."""
    path = vg.disks[source.disk].path
    try:
        within_deadline(
            lambda: blocks.read_through(Path(path), vg.bytes_of(source)), f"{path} does not answer"
        )
    except OSError as error:
        raise SourceUnreadable(f"{path} gave errors") from error


def _copy(vg: VolumeGroup, part: str, source: Run, target: Run) -> str:
    """Returns the device whose I/O now goes to both."""
    name, sectors = _detour_name(vg), len(vg.bytes_of(source)) // 512
    with lock_files.exclusive(vg):
        candidates = mapper.names_beginning(device_name(vg.name, part))
        users = detours.users_of(candidates, area_of(vg, source), sectors)
        if len(users) != 1:
            raise WrongState(f"the kernel does not map {part} as LVM's metadata says")
        # By this UUID LVM takes it for a logical volume, and does not scan it.
        detours.insert(name, f"LVM-{name}-{source.disk}", users[0], area_of(vg, source), sectors)
    detours.start_copy(name, area_of(vg, target))
    if not poll(lambda: _is_copied(vg, source, target), options.current().command_timeout, pause=0.02):
        raise Unavailable(f"the copy from {vg.disks[source.disk].path} did not end in time")
    blocks.flush(Path(vg.disks[target.disk].path))
    return users[0]


def area_of(vg: VolumeGroup, run: Run) -> Area:
    """As a table has it."""
    return Area(detours.key_of(Path(vg.disks[run.disk].path).stat().st_rdev), vg.bytes_of(run).start // 512)


def _is_copied(vg: VolumeGroup, source: Run, target: Run) -> bool:
    mirror = targets.mirror(_detour_name(vg))
    if mirror is None:
        raise Unavailable(f"the copy from {vg.disks[source.disk].path} is not running")
    if mirror.source_failed:
        raise SourceUnreadable(f"{vg.disks[source.disk].path} gave errors")
    if mirror.target_failed:
        raise HeadroomError(f"{vg.disks[target.disk].path} gave errors")
    return mirror.in_sync


def is_copying(vg: VolumeGroup) -> bool:
    return targets.mirror(_detour_name(vg)) is not None


def remove_detour(vg: VolumeGroup) -> None:
    """Keep the side that the metadata names. While it `is_copying`, `vg` must be from a report of LVM's own,
    since that waits for a commit which is still under way."""
    detour = mapper.by_name(_detour_name(vg))
    if detour is None:
        return
    if is_copying(vg) and mapper.open_count(detour.name):
        if vg.placeholder is None:
            raise WrongState(
                f"{vg.name}/{PLACEHOLDER} was removed during a move. `vgchange --refresh {vg.name}` ends that"
            )
        detours.end_copy(detour.name, on_target=detour.uuid.endswith(vg.placeholder.runs[0].disk))
    with lock_files.exclusive(vg):
        detours.remove(detour.name)
