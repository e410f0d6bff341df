"""The LVM commands that give legs and disks up, and replace them. None removes a volume."""

import re
from collections.abc import Iterable
from contextlib import ExitStack, suppress

from csi_driver.capacity import Leg
from csi_driver.errors import ProgramFailed, WrongState
from csi_driver.host import devices, mapper
from csi_driver.lvm import lock_files, redundancy
from csi_driver.lvm.changes import commands, exchange, guard
from csi_driver.lvm.changes.run import change
from csi_driver.lvm.model import LogicalVolume, Part, VolumeGroup, device_name, escaped
from csi_driver.lvm.runner import rows

# LVM fills in for missing extents with such error devices, and forgets some of them.
# pvmove leaves the spare active.
_ERROR_DEVICE = re.compile(r".+(-missing_\d+_\d+|_pmspare)")


def restore_disks(vg: VolumeGroup, disks: Iterable[str]) -> None:
    """Take back disks that are here again. Until then LVM treats them as missing."""
    change(vg.scope, "vgextend", "--restoremissing", vg.name, *(escaped(vg.disks[d].path) for d in disks))


def rebuild(vg: VolumeGroup, lv: LogicalVolume, part: Part, target: Leg, failing: str = "") -> None:
    """Start to fill a new leg on exactly these extents, in place of a missing or vacant one, or of the one on
    the `failing` disk. The array must be active. LVM does not check that enough other legs are in sync."""
    how = ("--replace", escaped(vg.disks[failing].path)) if failing else ("--repair",)
    where = (f"{vg.name}/{part.name}", *vg.ranges(target))
    commands.change_volume(lv, "lvconvert", "--yes", "--alloc=normal", *how, *where)


def complete_rebuild(vg: VolumeGroup, part: Part) -> None:
    """Make the second commit of a `rebuild` that was cut off, which no command of LVM's does. Until then the
    new legs have provisional names, and a flag that has them rebuilt at every activation. The array must be
    active, the group whole, and what the old legs have left removed."""
    names = {
        f"{part.name}_{kind}_{number}": f"{part.name}_{kind}_{leg}"
        for leg, number in part.misnamed
        for kind in ("rimage", "rmeta")
    }

    def edit(text: str) -> str:
        status = rf"(\n{re.escape(part.name)}_r(?:image|meta)_\d+ \{{\nid = .*\nstatus = .*)"
        text, flags = re.subn(f'{status}, "REBUILD"', r"\1", text)
        # From the moment that it has this table, the kernel's own superblocks say what is left to do.
        table = mapper.table(device_name(vg.name, part.name))
        if flags and not any("rebuild" in parameters.split() for _, _, parameters in table):
            raise WrongState(f"the kernel has yet to be given the new leg of {part.name}")
        for old, new in names.items():
            text = text.replace(f'"{old}"', f'"{new}"').replace(f"\n{old} {{", f"\n{new} {{")
        return text

    with lock_files.exclusive(vg) as lock:
        # First, since nothing would tell afterwards that this is still to do. LVM goes by their UUIDs.
        for old, new in names.items():
            if mapper.is_live(device_name(vg.name, old)):
                mapper.rename(device_name(vg.name, old), device_name(vg.name, new))
        exchange.commit(vg, lock, edit)


def drop_missing_legs(vg: VolumeGroup) -> None:
    """Turn every RAID leg that touches a missing disk into one with no extents, however few legs that leaves.
    Without `--mirrorsonly`, LVM would also remove every other volume there, even a pool with legs to spare.
    It fails if such volumes keep a disk in the group, but only after it has done this."""
    with ExitStack() as guards:
        for lv in vg.volumes.values():
            if not lv.is_thin and not vg.disks_under(lv).isdisjoint(vg.missing_disks):
                guards.enter_context(guard.suspendable(lv))
        change(vg.scope, "vgreduce", "--removemissing", "--mirrorsonly", "--force", vg.name)


def remove_missing_disks(vg: VolumeGroup) -> None:
    missing = set(vg.missing_disks)
    if left := sorted(name for name, lv in vg.volumes.items() if vg.disks_under(lv) & missing):
        raise WrongState(f"{vg.describe(missing)} cannot be given up, with parts of {', '.join(left)} on it")
    remove_partial_spare(vg)
    change(vg.scope, "vgreduce", "--removemissing", vg.name)


def remove_partial_spare(vg: VolumeGroup) -> None:
    """The spare for pools' metadata holds nothing, and LVM makes another when it needs one."""
    if any(run.disk in vg.missing_disks for run in vg.spare):
        for row in rows(
            vg.scope, "lvs", "--all", "--options=lv_full_name", "--select=lv_role=spare", vg.name
        ):
            change(vg.scope, "lvremove", "--yes", row["lv_full_name"])


def remove_error_devices(vg: VolumeGroup) -> None:
    for name in filter(_ERROR_DEVICE.fullmatch, devices.active_volumes(device_name(vg.name, ""))):
        with suppress(ProgramFailed):
            if mapper.open_count(name) == 0:
                mapper.remove(name)


def deactivate_strays(vg: VolumeGroup, lv: LogicalVolume) -> None:
    """Undoing the move of an inactive volume leaves the moved part active, and LVM then refuses the whole."""
    if not redundancy.examine(vg, lv).active:
        for part in lv.parts:
            kinds = ("rimage", "rmeta") * part.is_raid
            legs = (f"{part.name}_{kind}_{number}" for kind in kinds for number in range(len(part.legs)))
            for name in (part.name, *legs):
                if name != lv.name and mapper.open_count(device_name(vg.name, name)) == 0:
                    change(vg.scope, "lvchange", "--activate=n", f"{vg.name}/{name}")


def change_disk(vg: VolumeGroup, disk: str, tags: Iterable[str] = ()) -> None:
    """Let LVM allocate on it, and give it these tags too."""
    flags = [f"--addtag={tag}" for tag in sorted(tags)] + ["--allocatable=y"] * (
        not vg.disks[disk].allocatable
    )
    change(vg.scope, "pvchange", *flags, escaped(vg.disks[disk].path))


def remove_disk(vg: VolumeGroup, disk: str) -> None:
    """LVM refuses a disk that holds anything. It keeps its label, and so does not count as blank."""
    change(vg.scope, "vgreduce", vg.name, escaped(vg.disks[disk].path))
