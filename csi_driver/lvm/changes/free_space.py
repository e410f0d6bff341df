"""Zeroing extents that no logical volume has."""

import os
from collections.abc import Sequence

from csi_driver.capacity import Run, without
from csi_driver.errors import Busy, WrongState
from csi_driver.host import blocks
from csi_driver.host.programs import within_deadline
from csi_driver.lvm import lock_files
from csi_driver.lvm.cache import ondisk
from csi_driver.lvm.cache.text import Text
from csi_driver.lvm.model import VolumeGroup


def zero(vg: VolumeGroup, runs: Sequence[Run]) -> None:
    """The thread that writes holds LVM's lock. So even if a disk hangs and the caller gives up, no command
    can allocate an extent that a write is still on its way to."""

    def work() -> None:
        with lock_files.exclusive(vg):
            _require_current(vg)
            for run in runs:
                with ondisk.opened(vg.disks[run.disk], os.O_RDWR) as descriptor:
                    blocks.zero(descriptor, vg.bytes_of(run))
                    os.fsync(descriptor)

    if without(runs, (run for disk in vg.disks.values() for run in disk.free)):
        raise WrongState("those extents are not free")
    try:
        within_deadline(work, f"a disk of group {vg.name} does not answer")
    except ondisk.Unreadable:
        raise Busy(f"group {vg.name} has changed since it was read") from None


def _require_current(vg: VolumeGroup) -> None:
    commits = ondisk.Labels(on_new_device=lambda: None).commits(vg.disks.values())
    text = Text.split(ondisk.text_of(commits[0]))
    if text is None or (text.uuid, text.sequence) != (vg.uuid, vg.sequence):
        raise ondisk.Unreadable
