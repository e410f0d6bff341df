"""The pauses of background work. It keeps within `backgroundRate`, and gives way to tenants."""

import time
from collections.abc import Callable, Mapping, Set
from contextlib import ExitStack
from enum import Enum

from csi_driver.node.group import Group
from csi_driver.node.locks import Holders
from csi_driver.node.tenant_load import TenantLoad
from csi_driver.waiting import Stop

LOOK_SECONDS = 0.1
# A piece that hung on a disk does not earn a pause of hours.
MAX_WORK_SECONDS = 6.0


class Urgency(Enum):
    """The part of the time that work still gets beside busy tenants, so that it always ends."""

    CHORE = 0.08
    # A snapshot is not ready until it ends.
    AWAITED = 0.1
    # A call, or redundancy, is waiting for it.
    URGENT = 0.5
    # It would fail if it waited.
    NOW = 1.0


class _Pausing(Holders):
    """The jobs of a group that are giving way, by their urgency. Those of one urgency share its part."""


class Pace:
    """For one job, which uses these disks of these groups."""

    def __init__(self, disks: Mapping[Group, Set[str]], stop: Stop) -> None:
        self._disks, self._stop = disks, stop
        self.load()  # The next look then has something to compare with.
        self._resumed = time.monotonic()

    def load(self) -> float:
        known = ((group, group.cache.last, disks) for group, disks in self._disks.items())
        return max(
            (group.kept(TenantLoad).on(last, disks) for group, last, disks in known if last), default=0
        )

    def after(
        self, count: int, urgency: Callable[[], Urgency], meanwhile: Callable[[], None] = lambda: None
    ) -> None:
        """Pause after a piece of so many bytes. The urgency is asked again during the pause."""
        began = time.monotonic()
        worked = min(began - self._resumed, MAX_WORK_SECONDS)
        self._stop.check()
        for group in self._disks if count else ():
            group.rate_limit.pay(count, self._stop, meanwhile)
        while load := self.load():
            now = urgency()
            with ExitStack() as stack:
                pausing = [group.kept(_Pausing) for group in self._disks]
                for each in pausing:
                    stack.enter_context(each.hold(now.name, most=None))
                sharers = 1 if now is Urgency.NOW else max(each.count(now.name) for each in pausing)
                share = 1 - load * (1 - now.value / sharers)
                if (left := began + worked * (1 / share - 1) - time.monotonic()) < 0.001:
                    break
                self._stop.sleep(min(left, LOOK_SECONDS))
                meanwhile()
        self._resumed = time.monotonic()
