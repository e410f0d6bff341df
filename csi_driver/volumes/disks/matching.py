"""Finding the disks that a group's patterns match, and reading each as seldom as can be."""

import time
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import partial

from csi_driver.host import contents, devices
from csi_driver.host.contents import Contents
from csi_driver.host.devices import Device
from csi_driver.volumes.disks import blank
from csi_driver.volumes.disks.blank import Match
from csi_driver.volumes.state.group import Group
from csi_driver.volumes.state.store import Store
from csi_driver.waiting import in_thread

READ_SECONDS = 10.0
# A disk that was busy, gave errors or has been written to is read again after a pause, which doubles.
FIRST_PAUSE_SECONDS = 1.0
MAX_PAUSE_SECONDS = 30.0


@dataclass(frozen=True)
class _Reading:
    device: Device
    outcome: Future[Contents]
    at: float
    pause: float


class Matcher:
    """For one thread at a time."""

    def __init__(self, store: Store, group: Group) -> None:
        self._store, self._group = store, group
        self._readings: dict[int, _Reading] = {}

    def matches(self) -> tuple[Match, ...]:
        """Which disks are a group's own is as of that group's last read."""
        name, scan, found = self._group.name, devices.Scan(), []
        matched = {each.name: _matched_by(each) for each in self._store.groups.values()}
        members = {number: each.name for each in self._store.groups.values() for number in _members(each)}
        for number, path in matched.pop(name).items():
            if members.get(number) != name and (device := scan.device(number, path)):
                rivals = tuple(other for other, numbers in matched.items() if number in numbers)
                match = Match(device, rivals, members.get(number, ""))
                found.append(match if blank.refusal_unread(match) else self._with_contents(match))
        read = {match.device.inode for match in found if match.contents}
        self._readings = {
            inode: each for inode, each in self._readings.items() if inode in read or not each.outcome.done()
        }
        return tuple(found)

    def forget(self, device: Device) -> None:
        """Have it read again."""
        if (last := self._readings.get(device.inode)) and last.outcome.done():
            del self._readings[device.inode]

    def _with_contents(self, match: Match) -> Match:
        device, last = match.device, self._readings.get(match.device.inode)
        if last is None or _is_due(last, device):
            pause = min(2 * last.pause, MAX_PAUSE_SECONDS) if last else FIRST_PAUSE_SECONDS
            last = _Reading(device, in_thread(partial(contents.read, device)), time.monotonic(), pause)
            self._readings[device.inode] = last
            wait([last.outcome], READ_SECONDS)
        return replace(match, contents=last.outcome.result() if last.outcome.done() else Contents(hangs=True))


def _is_due(last: _Reading, device: Device) -> bool:
    if not last.outcome.done() or time.monotonic() < last.at + last.pause:
        return False
    found = last.outcome.result()
    return device != last.device or found.busy or bool(found.error)


def _matched_by(group: Group) -> dict[int, str]:
    found: dict[int, str] = {}
    for pattern in group.patterns:
        for number, path in devices.matching(pattern).items():
            found.setdefault(number, path)
    return found


def _members(group: Group) -> list[int]:
    last = None if group.cache.is_gone else group.cache.last
    numbers = (devices.number_of(disk.path) for disk in last.vg.disks.values()) if last else ()
    return [number for number in numbers if number is not None]


def unmatched(group: Group) -> list[str]:
    """The patterns that match no block device."""
    return [pattern for pattern in group.patterns if not devices.matching(pattern)]
