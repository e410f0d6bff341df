"""One configured volume group: reading it, and the lock under which it is changed."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import msgspec

from csi_driver.capacity.figures import Figures
from csi_driver.config import StorageClass
from csi_driver.errors import Busy, Unavailable
from csi_driver.host import locks
from csi_driver.lvm import commands
from csi_driver.lvm.reader import Reader
from csi_driver.volumes.inventory import Inventory, Volume
from csi_driver.volumes.waiting import Claims, wait_for

# For the lock, and for reports. A group that hangs must not take all of the server's threads.
MAX_WAITERS = 112


class OtherDriver(Unavailable):
    """Another process serves this group."""


class Group:
    def __init__(self, name: str, classes: dict[str, StorageClass]) -> None:
        self.name = name
        self.classes = classes
        # The newest report, kept when the group goes missing. Only this process writes our tags, so it
        # tells which group to ask for a name or an ID. No answer comes from it while the group answers.
        self.last: Inventory | None = None
        # The figures last given for each class.
        self.reported: dict[str, Figures] = {}
        # Thin pools that did not fit: the free extents that were not enough.
        self.pool_failures: dict[str, int] = {}
        self._reader = Reader(name)
        self._lock = threading.RLock()
        self._waiters = Claims()
        self._remembering = threading.Lock()
        self._ownership: BinaryIO | None = None

    def read(self) -> Inventory | None:
        """A fresh report, or None if the group is not on this node. It needs no lock."""
        before = self.last
        with self._waiters.hold(f"a report of group {self.name}", MAX_WAITERS):
            vg = self._reader.read(before.vg if before else None)
        if vg is None:
            return None
        inventory = Inventory(vg)
        with self._remembering:
            if self.last is None or self.last.vg.uuid != vg.uuid:
                ownership = locks.try_lock(vg.uuid)
                if ownership is None:
                    raise OtherDriver(f"another Headroom process serves volume group {self.name}")
                self._ownership, self.last = ownership, inventory
            elif self.last is before or vg.sequence >= self.last.vg.sequence:  # Else it was overtaken.
                self.last = inventory
        return inventory

    def require(self) -> Inventory:
        inventory = self.read()
        if inventory is None:
            raise Unavailable(f"volume group {self.name} is gone")
        return inventory

    def reread(self, id_: str) -> Volume:
        volume = self.require().get(id_)
        if volume is None:
            raise Unavailable(f"{id_} is no longer in volume group {self.name}")
        return volume

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._waiters.hold(f"volume group {self.name}", MAX_WAITERS):
            if not wait_for(lambda seconds: self._lock.acquire(timeout=seconds)):
                raise Busy(f"volume group {self.name} is busy with other calls")
        try:
            yield
        finally:
            self._lock.release()

    def update(self, volume: Volume, **changes: object) -> Volume:
        """Change fields of a volume's record, all in one commit."""
        record = msgspec.structs.replace(volume.record, **changes)
        with self.locked():
            commands.retag(volume.lv, volume.record.tags(), record.tags())
        return Volume(record, volume.lv, volume.vg)
