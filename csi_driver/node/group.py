"""One configured volume group, and the parts that serve it."""

import logging

from csi_driver.capacity.figures import Figures
from csi_driver.config import GroupSettings, StorageClass
from csi_driver.node.cache import GroupCache
from csi_driver.node.locks import GroupLock
from csi_driver.node.passes import Passes
from csi_driver.node.rate_limit import RateLimit
from csi_driver.node.record import GroupRecord
from csi_driver.node.zeros import Zeros

log = logging.getLogger(__name__)

_NO_FIGURES = Figures()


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
        node_label: str,
    ) -> None:
        self.name, self.classes, self.settings = name, classes, settings
        self.node_label = node_label
        # They match the disks that it is made of. With any, it is a listed group.
        self.patterns = settings.disks
        self.record = GroupRecord(name)
        # What is known of a listed group that is not on this node.
        self.why_absent = ""
        self.lock = GroupLock(name)
        self.cache = GroupCache(name, self.lock, exclusive, self.record, bool(exclusive and self.patterns))
        self.rate_limit = RateLimit(settings.background_rate)
        self.zeros = Zeros()
        self.passes = Passes(name)
        self.figure_log = FigureLog()
        # Thin pools that LVM could not fit: how many extents were free then.
        self.pool_failures: dict[str, int] = {}
