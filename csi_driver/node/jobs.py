"""The jobs that run now, and calls that wait for them. None of this is stored: the tags say what is due."""

import logging
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from csi_driver.errors import Busy, HeadroomError, NoExtents
from csi_driver.node.timetable import Timetable
from csi_driver.waiting import time_left, wait_for

log = logging.getLogger(__name__)

MAX_RETRY_SECONDS = 60.0
MAX_RACES_LOST = 16

_T = TypeVar("_T")


class Pending(Busy):
    """The call can go on once a wipe, a copy or another brief piece of work ends."""


class RunningJobs:
    """At most one job for each volume. It is given an event that tells it to stop, and returns
    whether it finished."""

    def __init__(self, listeners: list[Callable[[], None]]) -> None:
        self._listeners = listeners
        self.stopping = False
        self.timetable = Timetable(self.announce)
        self._changed = threading.Condition()
        self._changes = 0
        self._running: dict[str, threading.Event] = {}
        # After a failure: the pause that was imposed, and when it ends.
        self._pauses: dict[str, tuple[float, float]] = {}
        self._failures: dict[str, str] = {}

    def running(self) -> frozenset[str]:
        with self._changed:
            return frozenset(self._running)

    def paused(self) -> frozenset[str]:
        """Those whose last job failed a moment ago."""
        return frozenset(id_ for id_, (_, end) in self._pauses.copy().items() if end > time.monotonic())

    def failure_of(self, id_: str) -> str | None:
        """Why its last job failed, if it did."""
        return self._failures.get(id_) if id_ not in self._running else None

    def start(self, id_: str, what: str, work: Callable[[threading.Event], bool]) -> None:
        """Nothing happens if the volume has a job already, or is paused."""
        with self._changed:
            if self.stopping or id_ in self._running or id_ in self.paused():
                return
            stop = self._running[id_] = threading.Event()
        threading.Thread(target=self._run, args=(id_, what, work, stop), daemon=True).start()

    def _run(
        self, id_: str, what: str, work: Callable[[threading.Event], bool], stop: threading.Event
    ) -> None:
        time_left.set(lambda: 0 if stop.is_set() else float("inf"))
        started = time.monotonic()
        pause, _ = self._pauses.pop(id_, (0.5, 0))
        try:
            outcome = "ended" if work(stop) else "stopped"
            self._failures.pop(id_, None)
            log.info("%s of %s %s after %.3f s", what, id_, outcome, time.monotonic() - started)
        except Exception as error:
            pause = min(2 * pause, MAX_RETRY_SECONDS)
            self._pauses[id_], self._failures[id_] = (pause, time.monotonic() + pause), str(error)
            expected = isinstance(error, HeadroomError | OSError)
            log.warning(
                "%s of %s failed, and will be tried again: %s", what, id_, error, exc_info=not expected
            )
        with self._changed:
            del self._running[id_]
            self.announce()

    def retry_now(self) -> None:
        """End the pauses after failures, as their cause may have gone."""
        self._pauses.clear()

    def cancel(self, id_: str) -> None:
        if stop := self._running.get(id_):
            stop.set()

    def stop(self, seconds: float) -> None:
        with self._changed:
            self.stopping = True
            for stop in self._running.values():
                stop.set()
            self.announce()
            self._changed.wait_for(lambda: not self._running, seconds)

    def announce(self) -> None:
        """Wake all who wait: a job has ended, or there is one to start."""
        with self._changed:
            self._changes += 1
            self._changed.notify_all()
        for listener in self._listeners:
            listener()

    def watch(self) -> Callable[[float], bool]:
        """A function that waits, for so many seconds at most, for an announcement made after now."""
        seen = self._changes

        def announced(seconds: float) -> bool:
            with self._changed:
                return self._changed.wait_for(lambda: self._changes != seen, seconds)

        return announced

    def retry(self, attempt: Callable[[], _T]) -> _T:
        """Repeat `attempt` while the caller waits: if it is pending, after the next announcement, and if
        it lost its extents to an administrator's command, at once."""
        races_lost = 0
        while True:
            announced = self.watch()
            try:
                return attempt()
            except Pending:
                if time_left.get()() <= 0 or not wait_for(announced):
                    raise
            except NoExtents:
                races_lost += 1
                if time_left.get()() <= 0 or races_lost == MAX_RACES_LOST:
                    raise
