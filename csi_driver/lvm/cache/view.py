"""A group's last report, which is checked against the disks before every use and seldom made again.

It stands while the host's LVM settings, each disk's label and metadata header, and the state of each thin
pool are unchanged. A group that is absent, lacks a disk or the end of one, or is read around a hung one is
always reported.
"""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from csi_driver.errors import Unavailable
from csi_driver.host import targets
from csi_driver.lvm import settings, shell, unwritable
from csi_driver.lvm.cache import text
from csi_driver.lvm.cache.ondisk import Commit, Labels, Unreadable, last_paths, text_of
from csi_driver.lvm.cache.text import Text
from csi_driver.lvm.model import LogicalVolume, VolumeGroup
from csi_driver.lvm.report import read_group
from csi_driver.lvm.runner import epochs
from csi_driver.lvm.shell import LATE_SECONDS
from csi_driver.lvm.write_watch import WriteWatch
from csi_driver.waiting import Worker, in_thread

log = logging.getLogger(__name__)

_T = TypeVar("_T")
# With its hints file LVM may report without reading the disk on which a change has just hung. So for this
# long after one, a report that succeeds does not show that the next change would.
STALL_SECONDS = 30.0


@dataclass(frozen=True)
class _Entry:
    """A report, and the state of the disks and settings for which it holds."""

    vg: VolumeGroup
    settings: settings.Settings
    hang: object
    pools: tuple[str, ...]
    commits: list[Commit]
    text: Text


class View:
    """For one thread at a time."""

    def __init__(self, name: str) -> None:
        self._reader = Reader(name)
        self._labels = Labels(on_new_device=shell.forget)
        self._worker = Worker()
        self._writes = WriteWatch(name)
        self._latest: Future[Any] | None = None
        self._known: VolumeGroup | None = None
        self._entry: _Entry | None = None

    def read(self, report: bool = False) -> VolumeGroup | None:
        """The same object while nothing has changed. What only the kernel knows of a volume that is not a
        thin pool, such as its health, is fresh only with `report`."""
        self._writes.glance(self._known)
        entry, now, hang = self._entry, settings.current(), epochs.hang
        self._entry = None
        if entry and not report and (entry.settings, entry.hang) == (now, hang):
            self._entry = self._from_disks(lambda: self._check(entry))
        if self._entry is None:
            vg = self._reader.read(self._known)
            if vg is None:
                return None
            if vg.missing_disks or self._known is None or _paths(vg) != _paths(self._known):
                shell.forget()
            if any(not mark.hidden and mark.uuid in vg.disks for mark in unwritable.marks(vg.name)):
                vg = replace(vg, writable=False)
            self._known = vg = self._with_last_paths(vg)
            if not (vg.missing_disks or vg.shrunken_disks or vg.scope):
                self._entry = self._from_disks(lambda: self._first_entry(vg, now, hang))
            if self._writes.after_report(vg, disks_agree=bool(self._entry or vg.scope) or self._agree(vg)):
                return self.read(report=True)
        if self._entry:
            self._known = self._entry.vg
        return self._known

    def _from_disks(self, work: Callable[[], _T]) -> _T | None:
        """None if the disks give no sure answer, or are late with this work or with the one before."""
        if self._latest is None or self._latest.done():
            self._latest = future = self._worker.submit(work)
            try:
                return future.result(shell.LATE_SECONDS)
            except Exception as error:
                if not isinstance(error, Unreadable | OSError):
                    log.exception("cannot check the last report against the disks, and will ask LVM")
                if not isinstance(error, TimeoutError):
                    return None
        epochs.hang = object()
        return None

    def _agree(self, vg: VolumeGroup) -> bool:
        """LVM makes some commits on the disks that take them, and only warns of the others."""
        present = [disk for disk in vg.disks.values() if not disk.missing]
        return bool(self._from_disks(lambda: self._labels.commits(present)))

    def _with_last_paths(self, vg: VolumeGroup) -> VolumeGroup:
        absent = [disk for disk in vg.disks.values() if not disk.is_here]
        if not absent:
            return vg
        before = self._known.disks.values() if self._known else ()
        paths = {disk.uuid: disk.path if disk.is_here else disk.last_path for disk in before}
        if any(disk.uuid not in paths for disk in absent):
            present = [disk for disk in vg.disks.values() if not disk.missing]
            paths = (self._from_disks(lambda: last_paths(self._labels.commits(present)[0])) or {}) | paths
        named = {disk.uuid: replace(disk, last_path=paths.get(disk.uuid, "")) for disk in absent}
        return replace(vg, disks=vg.disks | named)

    def _first_entry(self, vg: VolumeGroup, now: settings.Settings, hang: object) -> _Entry:
        commits = self._labels.commits(vg.disks.values())
        written = Text.split(text_of(commits[0]))
        if written is None or (written.uuid, written.sequence) != (vg.uuid, vg.sequence):
            raise Unreadable
        pools = tuple(lv.name for lv in vg.volumes.values() if lv.is_thin_pool and now.activation)
        return _Entry(vg, now, hang, pools, commits, written)

    def _check(self, entry: _Entry) -> _Entry:
        commits = self._labels.commits(entry.vg.disks.values())
        if commits != entry.commits:
            written = Text.split(text_of(commits[0]))
            vg = text.updated(entry.vg, entry.text, written, entry.settings.activation) if written else None
            if written is None or vg is None:
                raise Unreadable
            vg = replace(vg, metadata_free_bytes=min(commit.free_bytes for commit in commits))
            entry = replace(entry, vg=vg, commits=commits, text=written)
        for name in entry.pools:
            pool = _with_usage(entry.vg.volumes[name])
            if pool != entry.vg.volumes[name]:
                entry = replace(entry, vg=replace(entry.vg, volumes=entry.vg.volumes | {name: pool}))
        return entry


def _paths(vg: VolumeGroup) -> dict[str, str]:
    return {disk.uuid: disk.path for disk in vg.disks.values()}


def _with_usage(pool: LogicalVolume) -> LogicalVolume:
    """How full a thin pool is, which is not in the metadata. One in any trouble is left to LVM."""
    status = targets.thin_pool(pool.device_name)
    if status is None and pool.data_percent is None and not pool.active:
        return pool
    if pool.health or pool.data_percent is None or status is None or not status.is_sound:
        raise Unreadable
    return replace(pool, data_percent=status.data_percent, metadata_percent=status.metadata_percent)


class Reader:
    """LVM scans every disk of the host, and so hangs with any of them. Naming the group's own disks avoids
    that, but also sets the host's filters aside and misses a new disk. So it is done only while a full scan
    is late, or has just been."""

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
