"""Waking a group's reconcile loop, and waiting for it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from csi_driver.errors import Busy
from csi_driver.node.locks import MAX_WAITERS, Holders
from csi_driver.waiting import wait_for


class Passes:
    def __init__(self, name: str) -> None:
        self._name = name
        self._changed = threading.Condition()
        self._waiters = Holders()
        self._wanted = False
        self._begun = self._ended = 0
        self._error: Exception | None = None

    def wake(self) -> None:
        with self._changed:
            self._wanted = True
            self._changed.notify_all()

    def wake_and_wait(self) -> None:
        """Return once a pass that began after now has made its changes, or raise what stopped it."""
        with self._waiters.hold(f"the loop of group {self._name}", MAX_WAITERS), self._changed:
            number = self._begun + 1
            self.wake()
            if not wait_for(lambda seconds: self._changed.wait_for(lambda: self._ended >= number, seconds)):
                raise Busy(f"volume group {self._name} is busy with other calls")
            if self._error:
                raise self._error

    @contextmanager
    def making_changes(self) -> Iterator[None]:
        """For the loop."""
        with self._changed:
            self._wanted, self._begun = False, self._begun + 1
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
            raise
        finally:
            with self._changed:
                self._ended, self._error = self._begun, failure
                self._changed.notify_all()

    def sleep(self, seconds: float) -> None:
        """For the loop. It returns at once if it was woken since its pass began."""
        with self._changed:
            self._changed.wait_for(lambda: self._wanted, seconds)
