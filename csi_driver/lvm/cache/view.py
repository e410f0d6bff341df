"""A group's last report, which is checked against the disks before every use and seldom made again.

It stands while the host's LVM settings, each disk's label and metadata header, and the state of each thin
pool are unchanged. A group that is absent, lacks a disk, or is read around a hung one is always reported.
"""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from csi_driver.host import targets
from csi_driver.lvm import settings
from csi_driver.lvm import shell
from csi_driver.lvm.cache import text
from csi_driver.lvm.cache.ondisk import Commit, Labels, Unreadable, last_paths, text_of
from csi_driver.lvm.cache.reader import Reader
from csi_driver.lvm.runner import epochs
from csi_driver.lvm.model import LogicalVolume, VolumeGroup
from csi_driver.lvm.cache.text import Text

_T = TypeVar("_T")


@dataclass(frozen=True)
class _Proof:
    """A group, and what showed that it was so."""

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
        self._errands = _Errands()
        self._known: VolumeGroup | None = None
        self._proof: _Proof | None = None

    def read(self, report: bool = False) -> VolumeGroup | None:
        """The same object while nothing has changed. What only the kernel knows of a volume that is not a
        thin pool, such as its health, is fresh only with `report`."""
        proof, now, hang = self._proof, settings.current(), epochs.hang
        self._proof = None
        if proof and not report and (proof.settings, proof.hang) == (now, hang):
            self._proof = self._errands.run(lambda: self._check(proof))
        if self._proof is None:
            vg = self._reader.read(self._known)
            if vg is None:
                return None
            if vg.missing_disks or self._known is None or _paths(vg) != _paths(self._known):
                shell.forget()
            self._known = vg = self._with_last_paths(vg)
            if not vg.missing_disks and not vg.scope:
                self._proof = self._errands.run(lambda: self._prove(vg, now, hang))
        if self._proof:
            self._known = self._proof.vg
        return self._known

    def _with_last_paths(self, vg: VolumeGroup) -> VolumeGroup:
        absent = [disk for disk in vg.disks.values() if not disk.is_here]
        if not absent:
            return vg
        before = self._known.disks.values() if self._known else ()
        paths = {disk.uuid: disk.path if disk.is_here else disk.last_path for disk in before}
        if any(disk.uuid not in paths for disk in absent):
            present = [disk for disk in vg.disks.values() if not disk.missing]
            paths = (self._errands.run(lambda: last_paths(self._labels.commits(present)[0])) or {}) | paths
        named = {disk.uuid: replace(disk, last_path=paths.get(disk.uuid, "")) for disk in absent}
        return replace(vg, disks=vg.disks | named)

    def _prove(self, vg: VolumeGroup, now: settings.Settings, hang: object) -> _Proof:
        commits = self._labels.commits(vg.disks.values())
        written = Text.split(text_of(commits[0]))
        if written is None or (written.uuid, written.sequence) != (vg.uuid, vg.sequence):
            raise Unreadable
        pools = tuple(lv.name for lv in vg.volumes.values() if lv.is_thin_pool and now.activation)
        return _Proof(vg, now, hang, pools, commits, written)

    def _check(self, proof: _Proof) -> _Proof:
        commits = self._labels.commits(proof.vg.disks.values())
        if commits != proof.commits:
            written = Text.split(text_of(commits[0]))
            vg = text.updated(proof.vg, proof.text, written, proof.settings.activation) if written else None
            if written is None or vg is None:
                raise Unreadable
            vg = replace(vg, metadata_free_bytes=min(commit.free_bytes for commit in commits))
            proof = replace(proof, vg=vg, commits=commits, text=written)
        for name in proof.pools:
            pool = _with_usage(proof.vg.volumes[name])
            if pool != proof.vg.volumes[name]:
                proof = replace(proof, vg=replace(proof.vg, volumes=proof.vg.volumes | {name: pool}))
        return proof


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


class _Errands:
    """A thread that reads the disks for its caller, who can then give up on one that hangs."""

    def __init__(self) -> None:
        self._work: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._results: SimpleQueue[Any] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._overdue = False

    def run(self, work: Callable[[], _T]) -> _T | None:
        """None if the disks prove nothing, or are late with this or with an earlier errand."""
        if self._thread is None or not self._thread.is_alive():
            self._thread, self._overdue = threading.Thread(target=self._serve, daemon=True), False
            self._thread.start()
        try:
            if self._overdue:
                self._results.get_nowait()
            self._work.put(work)
            self._overdue = True
            result: _T | None = self._results.get(timeout=shell.LATE_SECONDS)
        except Empty:
            epochs.hang = object()
            return None
        self._overdue = False
        return result

    def _serve(self) -> None:
        while True:
            work, result = self._work.get(), None
            with contextlib.suppress(Unreadable, OSError):
                result = work()
            self._results.put(result)
