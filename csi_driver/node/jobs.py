"""The jobs that run now, and calls that wait for them. None of this is stored: the tags say what is due."""

import threading
from collections.abc import Callable
from typing import TypeVar

from csi_driver.errors import Busy, NoExtents
from csi_driver.node.timetable import Timetable
from csi_driver.waiting import Stop, time_left, wait_for

MAX_RACES_LOST = 16

_T = TypeVar("_T")


class Pending(Busy):
    """The call or step can go on once a wipe, a copy or another brief piece of work ends."""


class RunningJobs:
    """At most one job runs for each key."""

    def __init__(self, listeners: list[Callable[[], None]]) -> None:
        self._listeners = listeners
        self.stopping = False
        self.timetable = Timetable(self.announce)
        self._changed = threading.Condition()
        self._changes = 0
        self._running: dict[str, Stop] = {}

    def running(self) -> frozenset[str]:
        with self._changed:
            return frozenset(self._running)

    def failure_of(self, key: str) -> str:
        """Why the last job of this key failed, if it did and no other has begun."""
        return "" if key in self._running else self.timetable.reason(key)

    def begin(self, key: str) -> Stop | None:
        """None if a job of this key runs already, or the node is stopping."""
        with self._changed:
            if self.stopping or key in self._running:
                return None
            return self._running.setdefault(key, Stop())

    def end(self, key: str) -> None:
        with self._changed:
            del self._running[key]
            self.announce()

    def cancel(self, key: str) -> None:
        if stop := self._running.get(key):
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
