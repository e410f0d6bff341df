"""Ending a pvmove that version 0.2 of the driver has left unfinished.

It has four commits. The first sets the copy up, the second chooses a side, the third points the volumes at
that side, and the last removes what is left. Devices are suspended around the first three.
"""

import re
from pathlib import Path

from csi_driver.capacity import per_disk
from csi_driver.host import detours, mapper
from csi_driver.lvm import lock_files
from csi_driver.lvm.changes import commands, exchange, extent_move
from csi_driver.lvm.changes.run import change
from csi_driver.lvm.model import Pvmove, VolumeGroup, device_name

# A pod cannot reach the host's lvmpolld.
_NO_DAEMON = "global{use_lvmpolld=0}"


def resume_devices(vg: VolumeGroup) -> None:
    """From the bottom up, since LVM would wait for ever on I/O that one of them holds. The tables that they
    had are good at each of those commits."""
    names = sorted(mapper.names_beginning(device_name(vg.name, "pvmove")), reverse=True)
    for device in filter(None, map(mapper.by_name, names)):
        users = Path("/sys/block", device.path.name, "holders").glob("*/dm/name")
        for name in (device.name, *(user.read_text().strip() for user in users)):
            if mapper.is_live(device.name):
                mapper.resume(name)


def remove_remnants(vg: VolumeGroup) -> None:
    for lv in sorted(vg.pvmove_remnants, key=lambda each: each.name):
        if mapper.open_count(lv.device_name):
            with lock_files.exclusive(vg):
                detours.remove(lv.device_name)
        commands.remove(lv)


def finish(vg: VolumeGroup, pvmove: Pvmove) -> None:
    """Make the third commit for one that `has_chosen`. LVM can neither go on from there nor go back."""
    (run,), device = pvmove.source, device_name(vg.name, pvmove.name)

    def edit(text: str) -> str:
        disk, start = exchange.area_in(text, run)
        text = re.sub(rf'"{pvmove.name}", (\d+)', lambda area: f'"{disk}", {start + int(area[1])}', text)
        own = rf'(\n{pvmove.name} \{{\nid = .*\n)status = .*((?s:.*?))type = "striped"(?s:.*?)\]'
        remnant = r'\1status = ["READ", "WRITE", "VISIBLE"]\2type = "error"'
        return re.sub(own, remnant, text).replace(', "LOCKED"', "")

    with lock_files.exclusive(vg) as lock:
        if mapper.is_live(device):
            kept = extent_move.area_of(vg, run)
            mapper.swap_table(
                device, [(len(vg.bytes_of(run)) // 512, "linear", f"{kept.device} {kept.start}")]
            )
        exchange.commit(vg, lock, edit)


def abort(vg: VolumeGroup, pvmove: Pvmove) -> None:
    """The volumes stay on the source, which has had every write. `pvmove --abort` itself refuses a group that
    lacks a disk. And LVM passes over a pvmove that is not active, while activating its volume could read from
    the unfinished copy. So an empty device stands in for that."""
    name = device_name(vg.name, pvmove.name)
    if not mapper.is_live(name):
        if mapper.open_count(name) is not None:
            mapper.remove(name)
        sectors = per_disk(pvmove.source).total() * vg.extent_bytes // 512
        mapper.create(name, pvmove.device_uuid, f"0 {sectors} error")
    flags = ("--polloperation=pvmove", "--abort", "--handlemissingpvs", "--interval=0")
    partial = 'activation{activation_mode="partial"}' * bool(vg.missing_disks)
    change(vg.scope, "lvpoll", *flags, f"{vg.name}/{pvmove.name}", overrides=f"{_NO_DAEMON} {partial}")
