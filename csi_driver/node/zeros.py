"""The free extents that are known to be zeros: the driver has zeroed them, and nobody has had them since.

What is known holds as of one commit. Each later commit, whoever made it, is searched for those extents. If
one cannot be found, all is forgotten, which costs only time.
"""

import logging
from collections.abc import Iterable
from concurrent.futures import Future, wait
from typing import Any

import msgspec

from csi_driver.capacity import Run, merged, without
from csi_driver.host import state
from csi_driver.lvm import VolumeGroup
from csi_driver.lvm.cache import history
from csi_driver.lvm.cache.ondisk import Commit, Labels, Unreadable
from csi_driver.lvm.shell import LATE_SECONDS
from csi_driver.waiting import Worker

log = logging.getLogger(__name__)

# The largest are kept.
MAX_RUNS = 1024


class _Known(msgspec.Struct, frozen=True):
    runs: tuple[Run, ...] = ()
    # The disk whose metadata area is followed, and the last commit that was seen there.
    disk: str = ""
    commit: Commit | None = None


class Zeros:
    """The disks are read on a thread of its own, since any of them may hang."""

    def __init__(self) -> None:
        self._worker: Worker | None = None
        self._latest: Future[Any] | None = None
        self._labels = Labels(on_new_device=lambda: None)
        # By the group's UUID.
        self._known: dict[str, _Known] = {}
        self._followed: object = None

    def now(self, vg: VolumeGroup) -> tuple[Run, ...]:
        outcome = self._submit(vg, ())
        return outcome.result() if wait([outcome], LATE_SECONDS).done else ()

    def add(self, vg: VolumeGroup, runs: Iterable[Run]) -> None:
        """With the group locked, just before the volume that has these zeros is removed."""
        wait([self._submit(vg, tuple(runs))], LATE_SECONDS)

    def follow(self, vg: VolumeGroup) -> None:
        """Catch up in the background, before the ring comes round."""
        known, version = self._known.get(vg.uuid), (vg.uuid, vg.sequence)
        if (
            (not known or known.runs)
            and version != self._followed
            and (not self._latest or self._latest.done())
        ):
            self._followed = version
            self._submit(vg, ())

    def _submit(self, vg: VolumeGroup, more: tuple[Run, ...]) -> Future[tuple[Run, ...]]:
        self._worker = self._worker or Worker()
        self._latest = outcome = self._worker.submit(lambda: self._update(vg, more))
        return outcome

    def _update(self, vg: VolumeGroup, more: tuple[Run, ...]) -> tuple[Run, ...]:
        name = f"zeros/{vg.uuid}.json"
        old = self._known.get(vg.uuid) or state.recall(name, _Known) or _Known()
        try:
            new = self._caught_up(vg, old, more) if old.runs or more else old
        except (Unreadable, OSError):
            new = _Known()
        self._known[vg.uuid] = new
        if new != old:
            state.remember(name, new)
        return new.runs

    def _caught_up(self, vg: VolumeGroup, old: _Known, more: tuple[Run, ...]) -> _Known:
        present = (disk for disk in vg.disks.values() if not disk.missing)
        disks = sorted(present, key=lambda disk: disk.uuid != old.disk)
        areas = ((disk.uuid, commit) for disk in disks for commit in self._labels.commits_on(disk))
        disk, commit = next(areas, ("", None))
        runs: tuple[Run, ...] = ()
        if old.commit and commit and disk == old.disk:
            try:
                runs = without(
                    old.runs, history.allocated_since(old.commit._replace(path=commit.path), commit)
                )
            except Unreadable:
                log.debug("lost track of which free extents of group %s are zeros", vg.name)
        kept = merged(run for run in (*without(runs, more), *more) if run.disk in vg.disks)
        return _Known(merged(sorted(kept, key=lambda run: -run.length)[:MAX_RUNS]), disk, commit)
