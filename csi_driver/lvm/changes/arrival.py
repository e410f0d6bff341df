"""Taking another node's group: asking whether it is free, naming it anew, and merging it into one of ours.

A power cut can stop any commit between two disks. After `vgrename` that leaves a group which LVM cannot read,
and after `vgmerge` two groups that both have the disks. So each is one `vgcfgrestore` of a text, which can
simply be done again. It also lets a merge change tags and names in the same commit.
"""

import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from csi_driver.errors import Busy, WrongState
from csi_driver.host import files, mapper, stacks
from csi_driver.host.programs import run_hot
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


def take(text: GroupText, disks: Sequence[Disk], before: list[GroupText]) -> None:
    """Write it to these disks, as a group that this host may use, if they still have the texts from `before`.
    It may have other disks, which are absent."""
    paths = [disk.path for disk in disks]
    devices_file.add(list(map(Path, paths)))
    absent = text.disk_sizes.keys() - {disk.uuid for disk in disks}
    with ExitStack() as stack:
        stand_ins = [stack.enter_context(_stand_in(uuid, text.disk_sizes[uuid])) for uuid in absent]
        lock = stack.enter_context(lock_files.exclusive_named(f"V_{text.name}"))
        if GroupText.all_on(disks) != before:
            raise Busy(f"group {text.name} was changed meanwhile")
        exchange.restore(
            text.name, str(text.on_host(hidden.own_system_id())), lock, (*paths, *stand_ins), paths
        )
    if absent:  # Any commit marks them as missing, so that LVM does not use one that returns.
        change(tuple(paths), "vgchange", "--deltag=headroom.none", text.name)


@contextmanager
def _stand_in(uuid: str, size_bytes: int) -> Iterator[str]:
    """LVM restores a group only if it finds every disk. This one is in memory, and has nothing but a label.
    The kernel removes it once it is closed, even if the process is killed."""
    with os.fdopen(os.memfd_create("stand-in"), "wb") as file:
        file.truncate(size_bytes)
        loop = run_hot("losetup", "--find", "--show", f"/proc/{os.getpid()}/fd/{file.fileno()}").strip()
    with files.opened(loop):
        run_hot("losetup", "--detach", loop)
        change((loop,), "pvcreate", f"--uuid={uuid}", "--norestorefile", "--pvmetadatacopies=0", loop)
        yield loop


def merge(vg: VolumeGroup, disks: Sequence[Disk], edit: Callable[[GroupText], GroupText]) -> None:
    """Edit the group's newest text, and write that to all of its disks and to these."""
    everywhere = list({disk.uuid: disk for disk in (*vg.disks.values(), *disks)}.values())
    with lock_files.exclusive(vg) as lock:
        text = GroupText.newest_on(everywhere, vg.uuid)
        if text is None or text.sequence != vg.sequence:
            raise WrongState(f"group {vg.name} was changed meanwhile")
        paths = tuple(disk.path for disk in everywhere)
        exchange.restore(vg.name, str(edit(text)), lock, paths, paths)
