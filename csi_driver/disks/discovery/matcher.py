"""Finding the disks that a group's patterns match, and reading each as seldom as can be."""

import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial

from csi_driver.disks.discovery import blank
from csi_driver.disks.discovery.blank import Match
from csi_driver.host import contents, devices
from csi_driver.host.contents import Contents
from csi_driver.host.devices import Device
from csi_driver.node import Group, Node
from csi_driver.waiting import backoff, in_thread

READ_SECONDS = 10.0
# A disk that has been written to is read again once the writes have ended for so long.
WRITES_END_SECONDS = 2.0
# Nor is it, or one that was busy or gave errors, read again before a pause, which doubles.
FIRST_PAUSE_SECONDS = 1.0
MAX_PAUSE_SECONDS = 30.0


class _Reading:
    def __init__(self, device: Device, last: "_Reading | None") -> None:
        self.device: Device = device
        self.number: int = last.number + 1 if last else 1
        earlier = last.outcome.result() if last and last.device == device else None
        self.outcome: Future[Contents] = in_thread(partial(contents.read, device, earlier))
        wait([self.outcome], READ_SECONDS)
        self._latest = device
        self._stands_until = time.monotonic() + backoff(self.number, FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS)

    def stands(self, device: Device) -> bool:
        """False once it is time to read the device again."""
        now = time.monotonic()
        if device != self._latest:
            self._latest, self._stands_until = device, max(self._stands_until, now + WRITES_END_SECONDS)
        found = self.contents_of(device)
        return found.hangs or now < self._stands_until or not (found.busy or found.error)

    def contents_of(self, device: Device) -> Contents:
        if not self.outcome.done():
            return Contents(hangs=True)
        found = self.outcome.result()
        return found if device == self.device else replace(found, busy=True)


class Matcher:
    """For one thread at a time."""

    def __init__(self, node: Node, group: Group, patterns: Sequence[str] | None = None) -> None:
        """With `patterns`, it looks for a replacement. Else it goes by `disks`, less the standby disks."""
        self._node, self._group, self._patterns = node, group, patterns
        self._readings: dict[int, _Reading] = {}

    def matches(self) -> tuple[Match, ...]:
        """Which disks are a group's own is as of that group's last read."""
        name, scan, found = self._group.name, devices.Scan(), []
        groups = self._node.groups.values()
        standby = _matched_by(pattern for each in groups for pattern in each.settings.standby)
        matched = {
            each.name: {n: path for n, path in _matched_by(each.patterns).items() if n not in standby}
            for each in groups
        }
        if self._patterns is not None:
            matched[name] = _matched_by(self._patterns)
        own = self._group.patterns if self._patterns is None else self._patterns
        named = _matched_by(filter(blank.names_partitions, own))
        members = {number: each.name for each in self._node.groups.values() for number in _members(each)}
        for number, path in matched.pop(name).items():
            if members.get(number) != name and (device := scan.device(number, path)):
                rivals = tuple(other for other, numbers in matched.items() if number in numbers)
                match = Match(device, rivals, members.get(number, ""), is_named=number in named)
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
        if last is None or not last.stands(device):
            last = self._readings[device.inode] = _Reading(device, last)
        return replace(match, contents=last.contents_of(device))


def _matched_by(patterns: Iterable[str]) -> dict[int, str]:
    found: dict[int, str] = {}
    for pattern in patterns:
        for number, path in devices.matching(pattern).items():
            found.setdefault(number, path)
    return found


def _members(group: Group) -> list[int]:
    last = None if group.cache.is_gone else group.cache.last
    numbers = (devices.number_of(disk.path) for disk in last.vg.disks.values()) if last else ()
    return [number for number in numbers if number is not None]


def unmatched(group: Group) -> list[str]:
    """The patterns that match no block device."""
    return [
        pattern for pattern in (*group.patterns, *group.settings.standby) if not devices.matching(pattern)
    ]
