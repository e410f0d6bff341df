"""Noticing that a disk of a group refuses writes, and that it takes them again.

A disk is probed only on suspicion: a change has failed, a commit has not reached all disks, the kernel has
dropped a leg, or the disk is back after it was missing. One that refuses is marked as `unwritable`.

A probe writes one sector back as it is: the last before LVM's metadata area, which LVM does not use. Where
sectors are so large that it also holds the label, LVM's own locks are held meanwhile.
"""

import errno
import logging
import math
import mmap
import os
import time
from collections.abc import Iterable, Sequence, Set
from concurrent.futures import Future, wait
from contextlib import ExitStack
from enum import Enum, auto
from functools import partial
from pathlib import Path

import msgspec

from csi_driver.host import blocks, devices, targets
from csi_driver.host.devices import Identity
from csi_driver.lvm import lock_files, unwritable
from csi_driver.lvm.model import VolumeGroup, device_name
from csi_driver.lvm.unwritable import Mark
from csi_driver.waiting import in_thread

log = logging.getLogger(__name__)

# Among so few volumes, a read itself asks the kernel for dropped legs. Among more, a thread does.
FEW_VOLUMES = 32
GLANCE_SECONDS, THREAD_SECONDS = 1.0, 5.0
# A read waits so long for a probe. One that takes longer counts when it ends.
PROBE_SECONDS = 5.0
# Between two probes of a disk that is still under suspicion.
SUSPECT_SECONDS = 10.0
# A disk that refuses is tried again after a quarter of the time for which it has, within these bounds.
MIN_RETRY_SECONDS, MAX_RETRY_SECONDS = 2.0, 300.0

_watches: dict[str, "WriteWatch"] = {}
_START_BYTES = 4096
_LABEL_BYTES = 2048
# Each is between two reads, so that a disk which was away for a moment is not taken for one that refuses.
_TRIES = 2


class Answer(Enum):
    TAKES = auto()
    REFUSES = auto()
    UNREADABLE = auto()
    # It has another label, or none. Nothing was written.
    OTHER_DISK = auto()


def after_failure(arguments: Sequence[str]) -> list[Mark]:
    """For a command that has failed: the disks that it met, of the groups that it names, and that refuse."""
    named = {word.partition("/")[0] for word in arguments}
    return [mark for name in named & _watches.keys() for mark in _watches[name].probe_all()]


class WriteWatch:
    def __init__(self, name: str) -> None:
        self._name = name
        self._vg: VolumeGroup | None = None
        self._glanced_at = -math.inf
        self._glance: Future[None] | None = None
        # The latest probe of each disk, and when it began.
        self._probes: dict[str, tuple[Future[Answer], float]] = {}
        _watches[name] = self

    def glance(self, vg: VolumeGroup | None) -> None:
        """Before each read, with what the last one gave. It seldom does anything."""
        self._vg, now = vg, time.monotonic()
        few = vg is None or len(vg.volumes) <= FEW_VOLUMES
        if now - self._glanced_at < (GLANCE_SECONDS if few else THREAD_SECONDS):
            return
        self._glanced_at = now
        if few:
            self._look(vg, patient=vg is None)
        elif self._glance is None or self._glance.done():
            self._glance = in_thread(partial(self._look, vg, patient=False))

    def after_report(self, vg: VolumeGroup, disks_agree: bool) -> bool:
        """True if a disk has just been marked, so that the report is out of date."""
        first, self._vg = self._vg is None, vg
        if vg.scope:
            return False
        suspects = {uuid for uuid, disk in vg.disks.items() if disk.missing or not disks_agree}
        return self._examine(vg, self._due(suspects | (_under_dropped_legs(vg) if first else set())))

    def probe_all(self) -> list[Mark]:
        vg, hidden = self._vg, {mark.uuid for mark in unwritable.marks(self._name) if mark.hidden}
        if vg is None or vg.scope:
            return []
        self._examine(vg, vg.disks.keys() - hidden)
        return [mark for mark in unwritable.marks(self._name) if mark.uuid not in hidden]

    def _look(self, vg: VolumeGroup | None, patient: bool) -> None:
        retries = [
            self._probe(mark.uuid, mark.identity)
            for mark in unwritable.marks(self._name)
            if self._due({mark.uuid}, _retry_seconds(mark))
        ]
        if patient:
            wait(retries, PROBE_SECONDS)
        if vg and not vg.scope:
            self._examine(vg, self._due(_under_dropped_legs(vg)))

    def _due(self, disks: Set[str], seconds: float = SUSPECT_SECONDS) -> set[str]:
        now = time.monotonic()
        return {uuid for uuid in disks if uuid not in self._probes or now - self._probes[uuid][1] >= seconds}

    def _examine(self, vg: VolumeGroup, suspects: Set[str]) -> bool:
        """True if a mark was added or changed."""
        refusing = self._those_that(Answer.REFUSES, vg, suspects)
        if not refusing:
            return False
        # With no disk left to it, LVM would have no group, and nothing could be read either.
        others = {uuid for uuid, disk in vg.disks.items() if not disk.missing} - refusing.keys()
        hidden = bool(self._those_that(Answer.TAKES, vg, others))
        known, changed = {mark.uuid: mark for mark in unwritable.marks(self._name)}, False
        for uuid, device in refusing.items():
            path = vg.disks[uuid].path
            mark = Mark(
                uuid=uuid, group=vg.name, path=path, identity=device, since=time.time(), hidden=hidden
            )
            if uuid not in known:
                log.warning("%s of group %s refuses writes", path, vg.name)
                unwritable.add(mark)
            elif hidden and not known[uuid].hidden:
                unwritable.add(msgspec.structs.replace(known[uuid], hidden=True))
            else:
                continue
            changed = True
        return changed

    def _those_that(self, answer: Answer, vg: VolumeGroup, disks: Iterable[str]) -> dict[str, Identity]:
        here = ((uuid, devices.identity_of(vg.disks[uuid].path)) for uuid in disks if vg.disks[uuid].is_here)
        found = {uuid: device for uuid, device in here if device}
        probes = {uuid: self._probe(uuid, device) for uuid, device in found.items()}
        done = wait(probes.values(), PROBE_SECONDS).done if probes else set()
        return {
            uuid: found[uuid] for uuid, each in probes.items() if each in done and each.result() is answer
        }

    def _probe(self, uuid: str, device: Identity) -> Future[Answer]:
        """A disk has one probe at a time, so that they do not pile up on one that hangs."""

        def work() -> Answer:
            answer = probe(device.node, uuid, self._name)
            for mark in unwritable.marks(self._name) if answer in (Answer.TAKES, Answer.OTHER_DISK) else ():
                if mark.uuid == uuid:
                    log.info("%s no longer refuses writes", mark.path)
                    unwritable.remove(mark)
            return answer

        if uuid not in self._probes or self._probes[uuid][0].done():
            self._probes[uuid] = in_thread(work), time.monotonic()
        return self._probes[uuid][0]


def _retry_seconds(mark: Mark) -> float:
    return min(max((time.time() - mark.since) / 4, MIN_RETRY_SECONDS), MAX_RETRY_SECONDS)


def _under_dropped_legs(vg: VolumeGroup) -> set[str]:
    found: set[str] = set()
    for part in (part for lv in vg.volumes.values() for part in lv.parts if part.is_raid):
        if (array := targets.raid(device_name(vg.name, part.name))) and array.dropped:
            found |= {run.disk for n, leg in enumerate(part.legs) if n in array.dropped for run in leg}
    return found


def probe(node: Path, uuid: str, group: str) -> Answer:
    """It takes as long as the disk does."""
    try:
        with ExitStack() as stack:
            sector = blocks.sector_bytes(node)
            if sector > _LABEL_BYTES:
                stack.enter_context(lock_files.shared("P_global"))
                stack.enter_context(lock_files.shared(f"V_{group}"))
            reader = os.open(node, os.O_RDONLY | os.O_DIRECT | os.O_CLOEXEC)
            stack.callback(os.close, reader)
            # Direct I/O needs an aligned buffer, which a mapping is.
            start = mmap.mmap(-1, max(_START_BYTES, sector))
            for attempt in range(_TRIES + 1):
                if os.preadv(reader, [start], 0) != len(start):
                    return Answer.UNREADABLE
                if uuid.replace("-", "").encode() not in start[:_LABEL_BYTES]:
                    return Answer.OTHER_DISK
                if attempt < _TRIES and _writes(reader, memoryview(start)[-sector:], len(start) - sector):
                    return Answer.TAKES
            return Answer.REFUSES
    except OSError:
        return Answer.UNREADABLE


def _writes(reader: int, sector: memoryview, offset: int) -> bool:
    """To the very device that was read, and through its cache."""
    try:
        writer = os.open(f"/proc/self/fd/{reader}", os.O_WRONLY | os.O_DIRECT | os.O_DSYNC | os.O_CLOEXEC)
    except OSError as error:
        if error.errno == errno.EROFS:
            return False
        raise
    try:
        return os.pwrite(writer, sector, offset) == len(sector)
    except OSError:
        return False
    finally:
        os.close(writer)
