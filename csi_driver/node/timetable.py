"""When work that no tag calls for, or that has failed, is next due. None of this outlasts the process."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from csi_driver.waiting import backoff

FIRST_PAUSE_SECONDS = 2.0
MAX_PAUSE_SECONDS = 600.0


class Attempt(NamedTuple):
    # The work, in words that no other work on the node has.
    what: str
    # What it rests on. Once that has changed, earlier failures say nothing.
    basis: object = None
    max_pause_seconds: float = MAX_PAUSE_SECONDS
    # Pauses double. With zero, the first failure has none.
    first_pause_seconds: float = 0


class _Failures(NamedTuple):
    basis: object = None
    in_a_row: int = 0
    reason: str = ""


class Timetable:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._lock = threading.Lock()
        self._times: dict[str, tuple[float, threading.Timer]] = {}
        self._failures: dict[str, _Failures] = {}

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
        basis, count, _ = self._failures.get(attempt.what, _Failures())
        return count if basis == attempt.basis else 0

    def may_try(self, attempt: Attempt) -> bool:
        return not self.failures(attempt) or self.has_come(attempt.what)

    def reason(self, what: str) -> str:
        """Why the last try failed, if it did."""
        return self._failures.get(what, _Failures()).reason

    def paused(self) -> frozenset[str]:
        """The work that failed a moment ago."""
        return frozenset(what for what in self._failures.copy() if not self.has_come(what))

    def note_failure(self, attempt: Attempt, reason: str = "") -> float:
        """Returns the pause."""
        count, most = self.failures(attempt), attempt.max_pause_seconds
        if attempt.first_pause_seconds:
            pause = backoff(count + 1, attempt.first_pause_seconds, most)
        else:
            pause = backoff(count, FIRST_PAUSE_SECONDS, most) if count else 0
        self._failures[attempt.what] = _Failures(attempt.basis, count + 1, reason)
        self.put_off(attempt.what, pause)
        return pause

    def note_success(self, attempt: Attempt) -> None:
        self._failures.pop(attempt.what, None)

    def retry_now(self, changed: str) -> None:
        """End the pauses of the work that rests on what has `changed`, or whose basis is not known."""
        for what, failures in self._failures.copy().items():
            if failures.basis in (None, changed):
                self._failures.pop(what, None)
