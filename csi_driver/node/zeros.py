"""What is known of a group's free extents: which are zeros, and which are worth reading to find out.

What is known holds as of one commit. Each later commit, whoever made it, is searched for those extents. If
one cannot be found, all of them have to be read again, which costs only time.
"""

import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from typing import Any

import msgspec
from msgspec.structs import replace

from csi_driver.capacity import Run, merged, within, without
from csi_driver.host import state
from csi_driver.lvm import VolumeGroup
from csi_driver.lvm.cache import history
from csi_driver.lvm.cache.ondisk import Commit, Labels, Unreadable, start_of
from csi_driver.lvm.shell import LATE_SECONDS
from csi_driver.waiting import Worker

log = logging.getLogger(__name__)

# Of each kind, the largest are kept.
MAX_RUNS = 1024
# An older file is as true as the newest, so it is written at most so often.
SAVE_SECONDS = 2.0
# A small metadata area loses its history again and again. The disks are then not read each time.
REREAD_SECONDS = 3600.0


class Known(msgspec.Struct, frozen=True):
    # The driver has zeroed them, or has read them.
    runs: tuple[Run, ...] = ()
    # These are ours to zero: their disk was taken blank, or they are what a wipe could not reach.
    unread: tuple[Run, ...] = ()
    # These are probably zeros. But someone else may have had them, so they are only ever read.
    doubted: tuple[Run, ...] = ()
    # The disks of a listed group whose free extents have been entered above.
    disks: tuple[str, ...] = ()
    # The last commit that was seen, in the metadata area of each disk.
    commits: dict[str, Commit] = {}

    @property
    def everything(self) -> tuple[Run, ...]:
        return (*self.runs, *self.unread, *self.doubted)

    def less(self, gone: Iterable[Run]) -> "Known":
        holes = tuple(gone)
        runs, unread, doubted = (without(each, holes) for each in (self.runs, self.unread, self.doubted))
        return replace(self, runs=runs, unread=unread, doubted=doubted)

    def plus(
        self, runs: Sequence[Run] = (), unread: Sequence[Run] = (), doubted: Sequence[Run] = ()
    ) -> "Known":
        rest = self.less((*runs, *unread, *doubted))
        return replace(
            rest, runs=(*rest.runs, *runs), unread=(*rest.unread, *unread), doubted=(*rest.doubted, *doubted)
        )


_Change = Callable[[Known], Known]


class Zeros:
    """The disks are read on a thread of its own, since any of them may hang."""

    def __init__(self, is_listed: bool, on_news: Callable[[], None]) -> None:
        """A listed group is made of disks that were blank. `on_news` is called when there is more to read."""
        self._is_listed, self._on_news = is_listed, on_news
        self._worker: Worker | None = None
        self._latest: Future[Any] | None = None
        self._labels = Labels(on_new_device=lambda: None)
        # By the group's UUID.
        self._known: dict[str, Known] = {}
        self._saved: dict[str, Known] = {}
        self._saved_at = self._lost_at = self._reread_from = -math.inf
        self._followed: object = None
        # What is left of the extents that are being read, once those that anyone has had are taken away.
        self._reading: tuple[Run, ...] = ()

    def now(self, vg: VolumeGroup) -> Known:
        """Nothing is known if a disk is late."""
        outcome = self._submit(vg, lambda known: known, saves=False)
        return outcome.result() if wait([outcome], LATE_SECONDS).done else Known()

    def add(
        self,
        vg: VolumeGroup,
        runs: Sequence[Run] = (),
        unread: Sequence[Run] = (),
        doubted: Sequence[Run] = (),
    ) -> None:
        """With the group locked: for extents that are free, or whose volume is about to be removed."""
        is_late = False

        def enter(known: Known) -> Known:
            """Once the caller has gone on, someone else may have had them."""
            return known if is_late else known.plus(runs, unread, doubted)

        wait([self._submit(vg, enter, saves=True, is_urgent=True)], LATE_SECONDS)
        is_late = True

    def to_read(self, vg: VolumeGroup) -> tuple[Run, ...]:
        """As of the last look at the disks."""
        known = self._known.get(vg.uuid, Known())
        runs = (*known.unread, *(known.doubted if time.monotonic() >= self._reread_from else ()))
        return runs and within(runs, (run for disk in vg.disks.values() for run in disk.free))

    def begin_reading(self, vg: VolumeGroup, run: Run) -> None:
        """The caller then makes sure that the run is free, and only then reads it."""

        def mark(known: Known) -> Known:
            self._reading = (*without(self._reading, [run]), *within([run], (*known.unread, *known.doubted)))
            return known

        self._submit(vg, mark, saves=False).result()

    def end_reading(self, vg: VolumeGroup, run: Run, zeros: Iterable[Run]) -> None:
        """The rest of the run is not read again."""

        def learn(known: Known) -> Known:
            read, self._reading = within(self._reading, [run]), without(self._reading, [run])
            return known.less(read).plus(within(zeros, read))

        self._submit(vg, learn, saves=True).result()

    def follow(self, vg: VolumeGroup) -> None:
        """Catch up in the background, before the ring comes round."""
        known, version = self._known.get(vg.uuid), (vg.uuid, vg.sequence, vg.missing_disks, vg.shrunken_disks)
        is_behind = version != self._followed and (not known or self._has_work(vg, known))
        if (is_behind or known != self._saved.get(vg.uuid)) and (not self._latest or self._latest.done()):
            self._followed = version
            self._submit(vg, lambda known: known, saves=True)

    def _has_work(self, vg: VolumeGroup, known: Known) -> bool:
        return bool(known.everything) or (self._is_listed and set(known.disks) != vg.disks.keys())

    def _submit(
        self, vg: VolumeGroup, change: _Change, saves: bool, is_urgent: bool = False
    ) -> Future[Known]:
        def work() -> Known:
            had_work = bool(self.to_read(vg))
            known = self._update(vg, change)
            is_time = is_urgent or time.monotonic() - self._saved_at > SAVE_SECONDS
            if saves and known != self._saved[vg.uuid] and (is_time or had_work > bool(self.to_read(vg))):
                state.remember(_file_of(vg), known)
                self._saved[vg.uuid], self._saved_at = known, time.monotonic()
            if self.to_read(vg) and not had_work:
                self._on_news()
            return known

        self._worker = self._worker or Worker()
        self._latest = outcome = self._worker.submit(work)
        return outcome

    def _update(self, vg: VolumeGroup, change: _Change) -> Known:
        if vg.uuid not in self._known:
            self._known[vg.uuid] = self._saved[vg.uuid] = state.recall(_file_of(vg), Known) or Known()
        known = self._known[vg.uuid]
        if self._has_work(vg, known) or change(known).everything:
            known = change(self._caught_up(vg, known))
            if not known.commits:
                known = Known(doubted=known.everything, disks=known.disks)
        kinds = (known.runs, known.unread, known.doubted)
        runs, unread, doubted = (_largest(run for run in each if run.disk in vg.disks) for each in kinds)
        self._known[vg.uuid] = replace(known, runs=runs, unread=unread, doubted=doubted)
        return self._known[vg.uuid]

    def _caught_up(self, vg: VolumeGroup, old: Known) -> Known:
        commits, unseen = self._commits(vg)
        earlier = {
            disk: it._replace(path=commits[disk].path) for disk, it in old.commits.items() if disk in commits
        }
        try:
            if not (old.everything and earlier):
                raise Unreadable
            first = next(iter(earlier))
            taken = history.allocated_since(earlier[first], commits[first])
            # Another disk can have been given the UUID of one, with `pvcreate --restorefile`.
            start = start_of(earlier[first])
            unseen |= {
                disk for disk, commit in earlier.items() if disk != first and start_of(commit) != start
            }
        except (Unreadable, OSError):
            taken, unseen = [], {run.disk for run in old.everything}
        known = old.less(taken)
        lost = [run for run in (*known.runs, *known.unread) if run.disk in unseen]
        if lost or any(run.disk in unseen for run in self._reading):
            log.debug("lost track of which free extents of group %s are zeros", vg.name)
            self._reread_from = max(self._reread_from, self._lost_at + REREAD_SECONDS)
            self._lost_at = time.monotonic()
        self._reading = tuple(run for run in without(self._reading, taken) if run.disk not in unseen)
        met = [it for it in vg.disks.values() if self._is_listed and it.uuid not in old.disks]
        new = without((run for each in met for run in each.free), known.everything)
        known = known.less(lost)
        disks = tuple(sorted(vg.disks)) if self._is_listed else ()
        return replace(known, doubted=(*known.doubted, *lost, *new), disks=disks, commits=commits)

    def _commits(self, vg: VolumeGroup) -> tuple[dict[str, Commit], set[str]]:
        """Those that are the same as the first disk's. And the disks that are away, and so can be written to
        unseen."""
        found, away = dict[str, Commit](), {*vg.missing_disks, *vg.shrunken_disks}
        for disk in (each for each in vg.disks.values() if not each.missing):
            try:
                if commits := self._labels.commits_on(disk):
                    found[disk.uuid] = commits[0]
            except (Unreadable, OSError):
                away.add(disk.uuid)
        first = next(iter(found.values()), None)
        return {disk: it for disk, it in found.items() if first and it.checksum == first.checksum}, away


def _file_of(vg: VolumeGroup) -> str:
    return f"zeros/{vg.uuid}.json"


def _largest(runs: Iterable[Run]) -> tuple[Run, ...]:
    return merged(sorted(merged(runs), key=lambda run: -run.length)[:MAX_RUNS])
