"""When work that no tag calls for, or that has failed, is next due. None of this outlasts the process."""

import threading
import time
from collections.abc import Callable, Hashable
from typing import NamedTuple

FIRST_PAUSE_SECONDS = 2.0
MAX_PAUSE_SECONDS = 600.0


class Attempt(NamedTuple):
    # The work, in words that name its group.
    what: str
    # What it rests on. Once that has changed, earlier failures say nothing.
    basis: Hashable = None
    max_pause_seconds: float = MAX_PAUSE_SECONDS


class Timetable:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._lock = threading.Lock()
        self._times: dict[str, tuple[float, threading.Timer]] = {}
        self._failures: dict[str, tuple[Hashable, int]] = {}

    def put_off(self, what: str, seconds: float) -> None:
        """The loops are woken when the time has come."""
        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), self._wake)
        timer.daemon = True
        with self._lock:
            if what in self._times:
                self._times[what][1].cancel()
            self._times[what] = (time.monotonic() + seconds, timer)
        timer.start()

    def has_come(self, what: str, first_seconds: float = 0) -> bool:
        """The first question about some work puts it off for `first_seconds`."""
        if first_seconds and what not in self._times:
            self.put_off(what, first_seconds)
        return what not in self._times or self._times[what][0] <= time.monotonic()

    def failures(self, attempt: Attempt) -> int:
        """In a row."""
        basis, count = self._failures.get(attempt.what, (None, 0))
        return count if basis == attempt.basis else 0

    def may_try(self, attempt: Attempt) -> bool:
        return not self.failures(attempt) or self.has_come(attempt.what)

    def note_failure(self, attempt: Attempt) -> float:
        """Returns the pause. There is none after the first failure, and then they double."""
        count = self.failures(attempt)
        pause = (
            min(FIRST_PAUSE_SECONDS * 2.0 ** min(count - 1, 16), attempt.max_pause_seconds) if count else 0
        )
        self._failures[attempt.what] = (attempt.basis, count + 1)
        self.put_off(attempt.what, pause)
        return pause

    def note_success(self, attempt: Attempt) -> None:
        self._failures.pop(attempt.what, None)
