"""Pausing a scrub for tenants. The kernel cannot see them through device-mapper, and a new rate would end it.

A check that is stopped goes on from the progress that it has last reported, which it does every few seconds.
So it is stopped just after a report. Its count of differences starts anew, so one that has found any runs on.
"""

from collections import Counter
from collections.abc import Callable

from csi_driver.engine import Context
from csi_driver.host import targets
from csi_driver.lvm import LogicalVolume, VolumeGroup, device_name
from csi_driver.metadata.scrub_tags import CHECK
from csi_driver.node import Group
from csi_driver.node.pace import Pace, Urgency
from csi_driver.waiting import Stopped, poll

# Below this load a pause would cost more than it gives.
LEAST_LOAD = 0.2
# Nearer to its end, a check could end by itself just as it is stopped, and would then start again.
LAST_PERCENT = 94.0
REPORT_LOOK_SECONDS = 0.02
RESUME_SECONDS = 1.0


class _Paused(dict[str, float]):
    """By part, how far its scrub has come. The kernel does not say while it is paused."""


class _CutOff(Counter[str]):
    """By part, how many scrubs in a row were cut off after they had paused, as by a snapshot."""


def percent_of(group: Group, lv: LogicalVolume) -> float | None:
    """None unless its scrub is paused."""
    paused = group.kept(_Paused).copy()
    return next((paused[part.name] for part in lv.parts if part.name in paused), None)


class Pauses:
    """For one check of one part. `require_same` raises if the array has been set up anew."""

    def __init__(
        self,
        context: Context,
        vg: VolumeGroup,
        name: str,
        part: str,
        urgency: Urgency,
        require_same: Callable[[], None],
    ) -> None:
        self._context, self._vg, self._part, self._require_same = context, vg, part, require_same
        self._device = device_name(vg.name, part)
        self._pace = Pace({context.group: vg.disks_under(vg.volumes[name])}, context.stop)
        self._cuts = context.group.kept(_CutOff)
        # So that a scrub ends even between frequent snapshots.
        least = (urgency, Urgency.URGENT, Urgency.NOW)[min(self._cuts[part], 2)]
        self._urgency = max(urgency, least, key=lambda each: each.value)
        self._has_paused = False
        # Those that were found just as it was stopped.
        self.mismatches = 0

    def is_due(self, array: targets.Raid, seconds: float) -> bool:
        """It waits for so long, or until it is time for a pause."""
        may_pause = array.action == CHECK and self._urgency is not Urgency.NOW and not self.mismatches
        if not may_pause or self._pace.load() < LEAST_LOAD:
            self._context.stop.sleep(seconds)
            return False
        has_reported = poll(lambda: targets.raid(self._device) != array, seconds, REPORT_LOOK_SECONDS)
        self._context.stop.check()
        return has_reported

    def pause(self) -> None:
        group, writer = self._context.group, self._context.writer
        with group.lock.held():
            self._require_same()
            array = targets.raid(self._device)
            if not array or array.action != CHECK or array.mismatches or array.sync_percent > LAST_PERCENT:
                return
            group.kept(_Paused)[self._part] = array.sync_percent
            writer.pause_scrub(self._vg, self._part)
        self._cuts[self._part] += not self._has_paused
        self._has_paused = True
        try:
            poll(lambda: not self._is_running(), RESUME_SECONDS, REPORT_LOOK_SECONDS)
            self.mismatches = (targets.raid(self._device) or array).mismatches
            if not self.mismatches:
                self._pace.after(0, lambda: self._urgency, self._require_same)
            with group.lock.held():
                self._require_same()
                writer.resume_scrub(self._vg, self._part)
            poll(self._is_running, RESUME_SECONDS, REPORT_LOOK_SECONDS)
        except Stopped:  # The next driver follows a check that it finds running.
            writer.resume_scrub(self._vg, self._part)
            raise
        finally:
            del group.kept(_Paused)[self._part]

    def note_end(self) -> None:
        del self._cuts[self._part]

    def _is_running(self) -> bool:
        array = targets.raid(self._device)
        return bool(array and array.action == CHECK)
