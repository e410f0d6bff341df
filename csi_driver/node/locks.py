"""Keeping calls and jobs out of each other's way."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from csi_driver.errors import Busy
from csi_driver.waiting import wait_for

# For a group's lock, and for its reports. A group that hangs must not take all of the server's threads.
MAX_WAITERS = 112


class Holders:
    """Who is at work on what, by ID or name."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders: Counter[str] = Counter()

    def __contains__(self, key: str) -> bool:
        return key in self._holders

    def count(self, key: str) -> int:
        return self._holders[key]

    def now(self) -> frozenset[str]:
        with self._lock:
            return frozenset(self._holders)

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


@dataclass(frozen=True)
class Operations:
    """What the running calls are doing."""

    # The IDs and names that calls are changing. A second call on one is refused.
    locks: Holders = field(default_factory=Holders)
    # The IDs that calls are about to copy from. They may be deleted, but not yet wiped.
    sources: Holders = field(default_factory=Holders)
    # The IDs that calls are building. Any other volume in that state was left by a crash.
    building: Holders = field(default_factory=Holders)


class GroupLock:
    """Held while a group's metadata is changed. A thread may take it again."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._waiters = Holders()
        self._holder: int | None = None
        # It rises by one each time that the lock is taken or let go.
        self.turn = 0

    @property
    def is_mine(self) -> bool:
        return self._holder == threading.get_ident()

    @property
    def is_wanted(self) -> bool:
        return bool(self._waiters.now())

    @contextmanager
    def held(self) -> Iterator[None]:
        if self.is_mine:
            yield
            return
        with self._waiters.hold(f"volume group {self._name}", MAX_WAITERS):
            if not wait_for(lambda seconds: self._lock.acquire(timeout=seconds)):
                raise Busy(f"volume group {self._name} is busy with other calls")
        self._holder, self.turn = threading.get_ident(), self.turn + 1
        try:
            yield
        finally:
            self._holder, self.turn = None, self.turn + 1
            self._lock.release()
