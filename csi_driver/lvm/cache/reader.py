"""Reading a group even while a disk of another group hangs.

LVM scans every disk of the host, and so hangs with any of them. Naming the group's own disks avoids that,
but also sets the host's filters aside and misses a new disk. So it is done only while a full scan is late,
or has just been.
"""

import time
from concurrent.futures import Future, wait

from csi_driver.errors import Unavailable
from csi_driver.lvm.model import VolumeGroup
from csi_driver.lvm.report import read_group
from csi_driver.lvm.runner import epochs
from csi_driver.lvm.shell import LATE_SECONDS
from csi_driver.waiting import in_thread

# With its hints file LVM may report without reading the disk on which a change has just hung. So for this
# long after one, a report that succeeds does not show that the next change would.
STALL_SECONDS = 30.0


class Reader:
    def __init__(self, name: str) -> None:
        self._name = name
        self._late: Future[VolumeGroup | None] | None = None

    def read(self, known: VolumeGroup | None) -> VolumeGroup | None:
        """A fresh report. `known` is an earlier one, if there is any."""
        if known is None:
            return read_group(self._name)
        scan = None
        stalled = time.monotonic() - epochs.stall < STALL_SECONDS
        if not stalled and (self._late is None or self._late.done()):
            scan = self._start_scan()
            if wait([scan], LATE_SECONDS).done and not isinstance(scan.exception(), Unavailable):
                return scan.result()
            self._late, epochs.hang = scan, object()
        group = read_group(self._name, tuple(disk.path for disk in known.disks.values() if not disk.missing))
        if group and group.missing_disks == known.missing_disks:
            return group
        # The disks are not those that were known, and only a full scan can tell lost from new.
        return (scan or self._start_scan()).result()

    def _start_scan(self) -> Future[VolumeGroup | None]:
        return in_thread(lambda: read_group(self._name))
