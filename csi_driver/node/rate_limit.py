"""A group's `backgroundRate`, and the part of it that wipes, copies and moves share. Rates are in bytes a
second. `disks/sync_rates.py` gives the rest to the kernel's syncs and scrubs."""

import math
import threading
import time
from collections.abc import Callable

from csi_driver.waiting import Stop

# The driver's own work keeps its part for so long after its last write.
WANTED_SECONDS = 5.0


class RateLimit:
    def __init__(self, ceiling: int | None) -> None:
        self.ceiling = ceiling
        # What the kernel's work leaves.
        self.own_rate = ceiling or 0
        # The RAID part that is being scrubbed. A change of its rate would end that.
        self.scrubbing = ""
        self._lock = threading.Lock()
        self._wanted_at = -math.inf
        # What has been written, and not yet paid for by waiting, as of that time.
        self._owed, self._owed_at = 0.0, time.monotonic()

    @property
    def trickle(self) -> int:
        """For a sync that waits for its turn. Zero if there is no ceiling."""
        return max(1, self.ceiling >> 22) << 10 if self.ceiling else 0

    @property
    def is_wanted(self) -> bool:
        return time.monotonic() - self._wanted_at < WANTED_SECONDS

    def pay(self, count: int, stop: Stop, meanwhile: Callable[[], None] = lambda: None) -> None:
        """After so many bytes were written: wait until the rate allows more."""
        stop.check()
        while self.ceiling and (seconds := self._seconds_owed(count)):
            stop.sleep(min(seconds, 0.5))
            count = 0
            meanwhile()

    def _seconds_owed(self, more: int) -> float:
        with self._lock:
            now = self._wanted_at = time.monotonic()
            self._owed = max(0.0, self._owed - (now - self._owed_at) * self.own_rate) + more
            self._owed_at = now
            return self._owed / max(self.own_rate, 1)
