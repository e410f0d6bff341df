"""Reading a group, for many threads at once."""

import logging
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from csi_driver.errors import HeadroomError, Unavailable
from csi_driver.host import devices
from csi_driver.lvm import VolumeGroup, advice, namesakes, stale_metadata
from csi_driver.lvm.cache.view import View
from csi_driver.lvm.runner import epochs, hide_namesakes
from csi_driver.metadata import group_tags
from csi_driver.node.inventory import Inventory, Volume
from csi_driver.node.locks import MAX_WAITERS, GroupLock, Holders
from csi_driver.node.ownership import NotOurs, Ownership
from csi_driver.node.record import GroupRecord

log = logging.getLogger(__name__)

PASSING_SECONDS = 0.05


class _Outcome(NamedTuple):
    number: int
    reported: bool
    result: Inventory | HeadroomError | None


class _UnderLock(NamedTuple):
    """What the lock's holder last read."""

    inventory: Inventory
    turn: int
    # The last change that any command had made by then.
    change: object
    read_at: float


class StaleGroup(NamedTuple):
    """A group as disks that have missed commits show it. Only its active arrays may be looked at."""

    inventory: Inventory
    # With the way out.
    reason: str


class GroupCache:
    def __init__(
        self, name: str, lock: GroupLock, exclusive: bool, record: GroupRecord, noting: bool, owner: str = ""
    ) -> None:
        """Unless `exclusive`, another process may be serving the group. With `noting`, the group is noted in
        the record before any caller learns of it. `owner` is what this node is called, if that is known."""
        self._owner = owner
        self._name, self._lock, self._record, self._noting = name, lock, record, noting
        self.ownership = Ownership(name) if exclusive else None
        # The newest inventory, kept when the group goes missing. It tells which group to ask for a name
        # or an ID. No answer comes from it unchecked while the group answers.
        self.last: Inventory | None = None
        # Whether the last read found none of its disks.
        self.is_gone = False
        # If it found only disks that have missed commits. The group then counts as gone too.
        self.stale: StaleGroup | None = None
        # Only for the command with which an operator accepts old data.
        self.shows_stale_metadata = False
        # Works out what readers will ask of an inventory. While calls queue for the lock, its holder does so
        # before they get to see one. Each reader would otherwise do it too, and wait for the interpreter.
        self.prepare: Callable[[Inventory], object] = lambda _: None
        self._view = View(name)
        namesakes.claim(name, record.own_among)
        # The UUID of a group of this name that is not ours.
        self._ignored = ""
        self._waiters = Holders()
        self._reading = threading.Lock()
        # Reads are numbered as they begin. A thread that asked before one began can use its outcome.
        self._begun = 0
        self._outcome = _Outcome(0, False, None)
        self._under_lock: _UnderLock | None = None

    def read(self, report: bool = False, fresh: bool = False) -> Inventory | None:
        """The group as it is, or None if it is not on this node. It needs no lock, and does not wait for
        one of our own changes: meanwhile it is what the lock's holder read. With `fresh` the disks are
        checked even then, so that one that has just failed shows. See `View.read` for `report`."""
        fresh = fresh or report
        if not fresh and (inventory := self._as_the_holder_read_it()):
            return inventory
        asked = self._begun
        with self._waiters.hold(f"a report of group {self._name}", MAX_WAITERS), self._reading:
            if not fresh and (inventory := self._as_the_holder_read_it()):
                return inventory
            change, began = epochs.change, time.monotonic()
            if self._outcome.number <= asked or report > self._outcome.reported:
                self._begun += 1
                try:
                    self._outcome = _Outcome(self._begun, report, self._read_disks(report))
                except HeadroomError as error:
                    self._outcome = _Outcome(self._begun, True, error)
            result = self._outcome.result
            if self._lock.is_mine:
                found = isinstance(result, Inventory) and result
                if found and self._lock.is_wanted:
                    self.prepare(found)
                self._under_lock = _UnderLock(found, self._lock.turn, change, began) if found else None
        if isinstance(result, HeadroomError):
            raise result
        return result

    def require(self) -> Inventory:
        inventory = self.read()
        if inventory is None:
            raise Unavailable(stale.reason if (stale := self.stale) else f"volume group {self._name} is gone")
        return inventory

    def reread(self, id_: str) -> Volume:
        volume = self.require().get(id_)
        if volume is None:
            raise Unavailable(f"{id_} is no longer in volume group {self._name}")
        return volume

    def _as_the_holder_read_it(self) -> Inventory | None:
        held, lock = self._under_lock, self._lock
        if held is None:
            return None
        if not (turns := lock.turn - held.turn):
            return held.inventory if not lock.is_mine or held.change is epochs.change else None
        # The lock is passing from one call to the next, which will read the disks itself.
        is_passing = not lock.is_mine and (turns == 2 or (turns == 1 and lock.is_wanted))
        is_recent = held.change is epochs.change and time.monotonic() - held.read_at < PASSING_SECONDS
        return held.inventory if is_passing and is_recent else None

    def _read_disks(self, report: bool) -> Inventory | None:
        vg, last = self._view.read(report), self.last
        if vg and (last is None or last.vg.uuid != vg.uuid) and self._is_a_tenant_s(vg):
            vg = None
        is_familiar = vg and last and (last.vg is vg or last.vg.disks.keys() == vg.disks.keys())
        if vg and (vg.missing_disks or not is_familiar) and self._is_outdated(vg):
            vg = None
        later = stale_metadata.missed(vg) if vg else None
        if vg and later and not self.shows_stale_metadata:
            self.stale, vg = StaleGroup(Inventory(vg), advice.for_stale_metadata(vg, later.disks)), None
        else:
            self.stale = None
        self.is_gone = vg is None
        if vg is None:
            if last and last.vg.uuid in self._record.read_if_sound().forgotten:
                self.last = None
            return None
        inventory = last if last and last.vg is vg else Inventory(vg, last)
        is_new = last is None or last.vg.uuid != vg.uuid
        if refusal := self._as_another_node_s(inventory) or (
            self._as_a_stranger(inventory) if is_new else None
        ):
            # LVM's hints leave out a disk that could not be read when they were made.
            hidden = namesakes.disks()
            hide_namesakes()
            if namesakes.disks() != hidden:
                return self._read_disks(report=True)
            self.is_gone = True
            raise NotOurs(refusal)
        if self.ownership:
            self.ownership.require(vg.uuid)
        if inventory is not last:
            if self.ownership:
                self._record.note_served(vg.uuid, bool(inventory.volumes), inventory.tags.owner)
            if self.ownership and not later:
                stale_metadata.note(vg)
            if self._noting:
                self._record.note(vg)
            self.last = inventory
        return inventory

    def _as_another_node_s(self, inventory: Inventory) -> str | None:
        """A node that has been renamed knows its group by the record."""
        vg, owner = inventory.vg, inventory.tags.owner
        if owner in ("", self._owner) or not self._owner:
            return None
        known = self._record.read_if_sound()
        if owner == known.owner and vg.uuid in known.served:
            return None
        return (
            f"volume group {vg.name} on {vg.describe(vg.disks)} belongs to node {owner}. If that node no "
            f"longer serves it, run `{advice.import_command(vg)}` here"
        )

    def _as_a_stranger(self, inventory: Inventory) -> str | None:
        """A group that an administrator has made anew has no volumes of ours yet. Another node's has."""
        vg, served = inventory.vg, self._record.served()
        if vg.uuid not in served and vg.uuid in self._record.read_if_sound().forgotten:
            return (
                f"volume group {vg.name} was given up, and is back on {vg.describe(vg.disks)}. To serve its "
                f"volumes again, run `{advice.import_command(vg)}`"
            )
        if not served or vg.uuid in served or not inventory.volumes:
            return None
        return (
            f"the volume group named {vg.name} on {vg.describe(vg.disks)} has the UUID {vg.uuid}, and the "
            f"one that this node served, {served[0]}, is not here. Bring its disks back. To serve the other "
            f"in its place, run `headroom forget-group {vg.name}` and then `{advice.import_command(vg)}`"
        )

    def _is_outdated(self, vg: VolumeGroup) -> bool:
        """A disk that was given up still has the group as it was then, and LVM finds that whole if the others
        have left too. One that an administrator has added again has the group as it is, whose tags say that
        it had left."""
        here = {disk.uuid for disk in vg.disks.values() if disk.is_here}
        return here.isdisjoint(group_tags.of(vg).former) and self._record.are_former(here)

    def _is_a_tenant_s(self, vg: VolumeGroup) -> bool:
        """The screen keeps LVM from tenants' devices, but for a moment a host's filter can outvote it."""
        holders = (devices.our_volume_under(disk.path) for disk in vg.disks.values() if disk.is_here)
        holder = next(filter(None, holders), None)
        if holder and self._ignored != vg.uuid:
            self._ignored = vg.uuid
            log.warning("ignoring a volume group named %s, which lies inside the volume %s", vg.name, holder)
        return bool(holder)
