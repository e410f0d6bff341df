"""Keeping calls out of each other's way, and waiting no longer than the caller will."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from csi_driver.errors import Busy

# Gives the seconds for which this thread may still wait. Each call and each job sets its own.
patience: ContextVar[Callable[[], float]] = ContextVar("patience", default=lambda: float("inf"))


class Pending(Busy):
    """The call can go on once a wipe or a copy ends."""


def wait_for(ready: Callable[[float], bool]) -> bool:
    """Call `ready` with timeouts until it is true or patience ends, which a cancellation can make it do."""
    while not ready(max(0.0, min(0.5, patience.get()()))):
        if patience.get()() <= 0:
            return False
    return True


class Claims:
    """Who is at work on what, by ID or name."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders: Counter[str] = Counter()

    def __contains__(self, key: str) -> bool:
        return key in self._holders

    @contextmanager
    def hold(self, key: str, most: int | None = 1) -> Iterator[None]:
        with self._lock:
            if most is not None and self._holders[key] >= most:
                raise Busy(
                    f"another call is at work on {key}" if most == 1 else f"{most} calls wait for {key}"
                )
            self._holders[key] += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders[key] -= 1
                if not self._holders[key]:
                    del self._holders[key]
