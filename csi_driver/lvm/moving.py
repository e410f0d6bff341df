"""Moving extents with pvmove, and making sure of the copy.

Left to itself, pvmove switches to the copy even if the kernel could not read some of it. The kernel says so
only in its log. So pvmove is ended once it has set the copy up, and finished only after the two sides have
been compared.
"""

from pathlib import Path

from csi_driver.capacity.extents import Run, per_disk, within
from csi_driver.errors import HeadroomError, Unavailable
from csi_driver.host import blocks, mapper, programs, targets
from csi_driver.lvm import runner
from csi_driver.lvm.model import Pvmove, VolumeGroup, device_name, escaped
from csi_driver.waiting import in_thread, poll

# A pod cannot reach the host's lvmpolld.
_NO_DAEMON = "global{use_lvmpolld=0}"
_A_YEAR = 365 * 86400
# It says so once it has committed the move, and let go of the group.
_SET_UP = "Checking progress after waiting"


class Unreadable(HeadroomError):
    """The source gave errors."""


def move(vg: VolumeGroup, source: Run, target: Run) -> None:
    """The group must have no other pvmove. If this raises, one may be left, which `abort` undoes."""
    name, old, new = device_name(vg.name, "pvmove0"), vg.disks[source.disk].path, vg.disks[target.disk].path
    flags = ("--atomic", "--alloc=anywhere", f"--interval=+{_A_YEAR}")
    ranges = (*vg.ranges([source]), *vg.ranges([target]))
    runner.change_until(_SET_UP, vg.scope, "pvmove", *flags, *ranges, overrides=_NO_DAEMON)

    def has_ended() -> bool:
        mirror = targets.mirror(name)
        if mirror is None:
            raise Unavailable(f"the copy from {old} is not running")
        if mirror.source_failed:
            raise Unreadable(f"{old} gave errors")
        if mirror.target_failed:
            raise HeadroomError(f"{new} gave errors")
        return mirror.in_sync

    if not poll(has_ended, programs.deadline_seconds, pause=0.02):
        raise Unavailable(f"the copy from {old} did not end in time")
    blocks.flush(Path(new))
    _compare(name, old, new)
    if not has_ended():  # A reload starts it again.
        raise Unavailable(f"the copy from {old} was started anew")
    runner.change(vg.scope, "pvmove", "--interval=0", escaped(old), overrides=_NO_DAEMON)


def _compare(name: str, old: str, new: str) -> None:
    source, target = (mapper.by_name(f"{name}_mimage_{side}") for side in (0, 1))
    if source is None or target is None:
        raise Unavailable(f"the copy from {old} is not running")
    paths = mapper.with_node(source).path, mapper.with_node(target).path
    try:
        equal = in_thread(lambda: blocks.are_equal(*paths)).result(programs.deadline_seconds)
    except TimeoutError:
        raise Unavailable(f"{old} or {new} does not answer") from None
    except OSError as error:
        from_source = error.filename == paths[0]
        raise (Unreadable if from_source else HeadroomError)(
            f"{old if from_source else new} gave errors"
        ) from error
    if not equal:
        raise HeadroomError(f"the copy on {new} differs from {old}")


def can_abort(vg: VolumeGroup, pvmove: Pvmove) -> bool:
    """LVM reloads no part of a thin pool that has a hole, and would be left halfway."""
    return not any(
        not part.is_raid and not part.disks.isdisjoint(vg.missing_disks)
        for lv in vg.volumes.values()
        if lv.is_thin_pool and within(pvmove.source, lv.inner_runs)
        for part in lv.parts
    )


def abort(vg: VolumeGroup, pvmove: Pvmove) -> None:
    """The volumes stay on the source, which has had every write. `pvmove --abort` itself refuses a group that
    lacks a disk. And LVM passes over a pvmove that is not active, while activating its volume could read from
    the unfinished copy. So an empty device stands in for that."""
    name = device_name(vg.name, pvmove.name)
    if not mapper.is_live(name):
        if mapper.open_count(name) is not None:
            mapper.remove(name)
        mapper.create_empty(name, pvmove.device_uuid, per_disk(pvmove.source).total() * vg.extent_bytes)
    flags = ("--polloperation=pvmove", "--abort", "--handlemissingpvs", "--interval=0")
    partial = 'activation{activation_mode="partial"}' * bool(vg.missing_disks)
    runner.change(vg.scope, "lvpoll", *flags, f"{vg.name}/{pvmove.name}", overrides=f"{_NO_DAEMON} {partial}")
