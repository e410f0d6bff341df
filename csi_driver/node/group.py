"""One configured volume group, and the parts that serve it."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar, cast

from csi_driver.capacity import Figures
from csi_driver.config import GroupSettings, StorageClass
from csi_driver.errors import Busy
from csi_driver.node.cache import GroupCache
from csi_driver.node.inventory import Inventory, Projection
from csi_driver.node.locks import MAX_WAITERS, GroupLock, Holders
from csi_driver.node.rate_limit import RateLimit
from csi_driver.node.record import GroupRecord
from csi_driver.node.zeros import Zeros
from csi_driver.waiting import wait_for

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_NO_FIGURES = Figures()
# The longest pause between two tries of Kubernetes' provisioner.
ROOM_WANTED_SECONDS = 300.0

# A group's storage classes, by name.
Classes = Mapping[str, StorageClass]
# Plans the work on a group's disks, for the group as it will be.
Projector = Callable[[Inventory, Classes], Projection]


class Passes:
    """Waking the group's loop, and waiting for it."""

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


class FigureLog:
    """Logs why a class has nothing available, once for each reason."""

    def __init__(self) -> None:
        self._last: dict[str, Figures] = {}

    def last(self, class_name: str) -> Figures:
        return self._last.get(class_name, _NO_FIGURES)

    def note(self, class_name: str, now: Figures) -> Figures:
        before, self._last[class_name] = self.last(class_name), now
        if now.obstacle and now.obstacle != before.obstacle:
            log.warning("class %s has nothing available: %s", class_name, now.obstacle)
        elif before.obstacle and not now.obstacle:
            log.info("class %s: %s", class_name, now)
        return now


class Group:
    def __init__(
        self,
        name: str,
        classes: dict[str, StorageClass],
        exclusive: bool,
        settings: GroupSettings,
        project: Projector,
        owner: str = "",
    ) -> None:
        """`owner` is what this node is called in the group's tags. A command may not know that."""
        self.owner = owner
        self.name, self.classes, self.settings = name, classes, settings
        self._project = project
        # They match the disks that it is made of. With any, it is a listed group.
        self.patterns = settings.patterns
        self.record = GroupRecord(name)
        # What is known of a listed group that is not on this node.
        self.why_absent = ""
        self.lock = GroupLock(name)
        self.cache = GroupCache(
            name, self.lock, exclusive, self.record, bool(exclusive and self.patterns), owner
        )
        self.rate_limit = RateLimit(settings.background_rate)
        self.passes = Passes(name)
        self.zeros = Zeros(bool(self.patterns), self.passes.wake)
        self.figure_log = FigureLog()
        # Thin pools that LVM could not fit: how many extents were free then.
        self.pool_failures: dict[str, int] = {}
        # The classes for which a call has needed more than their thin pool has been built to.
        self.pools_to_spread: set[str] = set()
        # When a call last had to wait for a wipe or a copy to give room back.
        self.room_wanted_at = -math.inf
        self._kept: dict[type[object], object] = {}

    @property
    def is_short_of_room(self) -> bool:
        return time.monotonic() - self.room_wanted_at < ROOM_WANTED_SECONDS

    def kept(self, kind: type[_T]) -> _T:
        """The group's one instance of a class in which a feature remembers something between its steps."""
        return cast(_T, self._kept.setdefault(kind, kind()))

    def projection(self, inventory: Inventory) -> Projection | None:
        """None unless a disk is leaving."""
        return self._project(inventory, self.classes) if inventory.tags.leaving else None

    def projected(self, inventory: Inventory) -> Inventory:
        return projection.inventory if (projection := self.projection(inventory)) else inventory
