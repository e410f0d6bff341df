"""One configured volume group: reading it, and the lock under which it is changed."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import msgspec

from csi_driver.capacity.figures import Figures
from csi_driver.config import StorageClass
from csi_driver.errors import Busy, HeadroomError, Unavailable
from csi_driver.host import locks
from csi_driver.lvm import commands
from csi_driver.lvm.runner import epochs
from csi_driver.lvm.cache.view import View
from csi_driver.volumes.state.inventory import Inventory, Volume
from csi_driver.volumes.state.locks import Claims, wait_for

# For the lock, and for reports. A group that hangs must not take all of the server's threads.
MAX_WAITERS = 112


class OtherDriver(Unavailable):
    """Another process serves this group."""


class _Outcome(NamedTuple):
    number: int
    reported: bool
    result: Inventory | HeadroomError | None


class Group:
    def __init__(self, name: str, classes: dict[str, StorageClass], exclusive: bool = True) -> None:
        """Unless `exclusive`, another process may be serving the group."""
        self._exclusive = exclusive
        self.name = name
        self.classes = classes
        # The newest inventory, kept when the group goes missing. It tells which group to ask for a name
        # or an ID. No answer comes from it unchecked while the group answers.
        self.last: Inventory | None = None
        # Whether the last look found none of its disks.
        self.is_gone = False
        # The figures last given for each class.
        self.reported: dict[str, Figures] = {}
        # Thin pools that did not fit: the free extents that were not enough.
        self.pool_failures: dict[str, int] = {}
        self._view = View(name)
        self._lock = threading.RLock()
        self._waiters = Claims()
        self._ownership: BinaryIO | None = None
        self._reading = threading.Lock()
        # Reads are numbered as they begin. Who asked before one began can use its outcome.
        self._begun = 0
        self._outcome = _Outcome(0, False, None)
        self._holder: int | None = None
        # What the lock's holder last read, and the last change that any command had made by then.
        self._vouched: tuple[Inventory, object] | None = None

    def read(self, report: bool = False, fresh: bool = False) -> Inventory | None:
        """The group as it is, or None if it is not on this node. It needs no lock, and does not wait for
        one of our own changes: meanwhile it is what the lock's holder read. With `fresh` the disks are
        checked even then, so that one that has just failed shows. See `View.read` for `report`."""
        fresh = fresh or report
        if not fresh and (inventory := self._as_vouched()):
            return inventory
        asked = self._begun
        with self._waiters.hold(f"a report of group {self.name}", MAX_WAITERS), self._reading:
            if not fresh and (inventory := self._as_vouched()):
                return inventory
            change = epochs.change
            if self._outcome.number <= asked or report > self._outcome.reported:
                self._begun += 1
                try:
                    self._outcome = _Outcome(self._begun, report, self._look(report))
                except HeadroomError as error:
                    self._outcome = _Outcome(self._begun, True, error)
            result = self._outcome.result
            if self._holder == threading.get_ident():
                self._vouched = (result, change) if isinstance(result, Inventory) else None
        if isinstance(result, HeadroomError):
            raise result
        return result

    def _as_vouched(self) -> Inventory | None:
        vouched = self._vouched
        if vouched and (self._holder != threading.get_ident() or vouched[1] is epochs.change):
            return vouched[0]
        return None

    def _look(self, report: bool) -> Inventory | None:
        vg, last = self._view.read(report), self.last
        self.is_gone = vg is None
        if vg is None:
            return None
        if self._exclusive and (last is None or last.vg.uuid != vg.uuid):
            ownership = locks.try_lock(vg.uuid)
            if ownership is None:
                raise OtherDriver(f"another Headroom process serves volume group {self.name}")
            self._ownership = ownership
        if last is None or last.vg is not vg:
            self.last = Inventory(vg, last)
        return self.last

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
        outermost, self._holder = self._holder is None, threading.get_ident()
        try:
            yield
        finally:
            if outermost:
                self._vouched = self._holder = None
            self._lock.release()

    def update(self, volume: Volume, **changes: object) -> Volume:
        """Change fields of a volume's record, all in one commit."""
        record = msgspec.structs.replace(volume.record, **changes)
        if record != volume.record:
            with self.lock.held():
                self.read()
                commands.retag(volume.lv, volume.record.tags(), record.tags())
        return Volume(record, volume.lv, volume.vg)
