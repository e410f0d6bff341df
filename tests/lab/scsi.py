"""SCSI disks for tests. See scsi.sh."""

import itertools

from tests.lab.disks import Disk, run
from tests.pools import MIB

_serial = itertools.count()


class ScsiDisk:
    def __init__(self, size_bytes):
        self._model = f"disk{next(_serial)}"
        self.path = f"/dev/disk/by-id/scsi-{self._model}"
        # The mapped devices that stand for it, and that a reboot leaves.
        self.name, self.dead_names = f"platters_{self._model}", []
        Disk.made.append(self)
        self._ask("make", Disk.next_offset // MIB, size_bytes // MIB)
        Disk.next_offset += size_bytes

    def _ask(self, verb, *arguments):
        run("tests/lab/scsi.sh", verb, self._model, *arguments)

    def pull(self):
        self._ask("pull")

    def plug(self):
        """While anything has its old device open, it gets another name."""
        self._ask("plug")

    def destroy(self):
        self._ask("destroy")
