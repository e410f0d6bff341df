"""Taking another node's group: asking whether it is free, naming it anew, and merging it into one of ours.

A power cut can stop any commit between two disks. After `vgrename` that leaves a group which LVM cannot read,
and after `vgmerge` two groups that both have the disks. So each is one `vgcfgrestore` of a text, which can
simply be done again. It also lets a merge change tags and names in the same commit.
"""

import mmap
import os
from collections.abc import Callable, Iterable, Sequence, Set
from pathlib import Path

from csi_driver.errors import WrongState
from csi_driver.host import mapper, stacks
from csi_driver.lvm import hidden, lock_files, roll_call, usage
from csi_driver.lvm.cache import ondisk
from csi_driver.lvm.changes import devices_file, exchange
from csi_driver.lvm.changes.run import change
from csi_driver.lvm.group_text import GroupText
from csi_driver.lvm.model import Disk, VolumeGroup


def write_roll_call(disk: Disk, words: bytes) -> None:
    """Where sectors are larger, LVM's label is written back with it."""
    length = max(disk.sector_bytes, roll_call.SECTOR_BYTES)
    with ondisk.opened(disk, os.O_RDWR | os.O_DSYNC) as descriptor, mmap.mmap(-1, length) as sector:
        start = roll_call.BLOCK_BYTES - length
        os.preadv(descriptor, [sector], start)
        sector[-roll_call.SECTOR_BYTES :] = words.ljust(roll_call.SECTOR_BYTES, b"\0")
        os.pwrite(descriptor, sector, start)


def answer_roll_call(vg: VolumeGroup, disk: Disk, node_label: str) -> None:
    with lock_files.exclusive(vg):
        write_roll_call(disk, roll_call.ANSWER + node_label.encode())


def remove_devices(group_uuid: str) -> None:
    """Those of a group that LVM cannot be asked about, with the driver's own layers on them."""
    if busy := usage.devices_in_use(group_uuid):
        raise WrongState(f"{', '.join(busy)} is in use")
    for device in stacks.upwards(*usage.devices_of(group_uuid)):
        mapper.remove(device.name)


def retag(vg: VolumeGroup, tags: Set[str]) -> None:
    """For a group that keeps its name, which may lack a disk."""
    devices_file.add([Path(disk.path) for disk in vg.disks.values() if disk.is_here])
    flags = [f"--deltag={tag}" for tag in vg.tags - tags] + [f"--addtag={tag}" for tag in tags - vg.tags]
    if flags:
        change(vg.scope, "vgchange", *sorted(flags), vg.name)


def take(text: GroupText, disks: Sequence[Disk]) -> None:
    """Write it to these disks, as a group that this host may use."""
    devices_file.add([Path(disk.path) for disk in disks])
    with lock_files.exclusive_named(f"V_{text.name}") as lock:
        _restore(text.on_host(hidden.own_system_id()), disks, lock)


def merge(vg: VolumeGroup, disks: Sequence[Disk], edit: Callable[[GroupText], GroupText]) -> None:
    """Edit the group's newest text, and write that to all of its disks and to these."""
    everywhere = list({disk.uuid: disk for disk in (*vg.disks.values(), *disks)}.values())
    with lock_files.exclusive(vg) as lock:
        text = GroupText.newest_on(everywhere, vg.uuid)
        if text is None or text.sequence != vg.sequence:
            raise WrongState(f"group {vg.name} was changed meanwhile")
        _restore(edit(text), everywhere, lock)


def _restore(text: GroupText, disks: Iterable[Disk], lock: int) -> None:
    paths = tuple(disk.path for disk in disks)
    exchange.restore(text.name, str(text), lock, paths, paths)
