"""Trimming a class's mounted filesystems, so that the space of deleted files goes back to the pool."""

import errno
import logging
import threading
import time
from collections.abc import Iterator, Mapping

from csi_driver.config import StorageClass
from csi_driver.engine.step import Activity, Task
from csi_driver.host import fitrim, mapper
from csi_driver.host.mount_table import Mount
from csi_driver.metadata.states import State
from csi_driver.node.group import Group
from csi_driver.node.inventory import Inventory, Volume
from csi_driver.node.node import Node

log = logging.getLogger(__name__)

# The time of the last trim is not stored, and a driver may be restarted more often than `trimEvery`.
FIRST_SECONDS = 600.0

# By class, the IDs of the volumes whose last trim failed, which has been logged.
_failing: dict[str, set[str]] = {}


def _key(class_name: str) -> str:
    return f"class {class_name}"


def whose_time_has_come(node: Node, classes: Mapping[str, StorageClass]) -> frozenset[str]:
    return frozenset(
        name
        for name, each in classes.items()
        if each.trim_every and node.jobs.timetable.has_come(_key(name), min(each.trim_every, FIRST_SECONDS))
    )


def due(inventory: Inventory, activity: Activity) -> Iterator[Task]:
    for name in sorted(activity.to_trim):
        if _key(name) not in activity.running:
            yield Task(name, _key(name))


def run(node: Node, group: Group, class_name: str, stop: threading.Event) -> bool:
    """One volume at a time. It takes no operation lock, so no call is refused for it."""
    try:
        volumes = [v for v in group.cache.require().of_class(class_name) if v.record.state is State.READY]
        failing = _failing.setdefault(class_name, set())
        failing &= {volume.id for volume in volumes}
        mounts = fitrim.writable_mounts()
        for volume in volumes:
            try:
                device = volume.data_device()
                if device and (mount := mounts.get(device.uuid)):
                    if not _trim(mount, stop):
                        return False
                    failing.discard(volume.id)
            except OSError as error:
                if volume.id not in failing:
                    log.warning("cannot trim %s: %s", volume.id, _cause(volume, error))
                failing.add(volume.id)
        return True
    finally:
        node.jobs.timetable.put_off(_key(class_name), group.classes[class_name].trim_every or 0)


def _cause(volume: Volume, error: OSError) -> str | None:
    if error.errno not in (errno.EOPNOTSUPP, errno.ENOTTY):
        return error.strerror
    if volume.record.is_encrypted and fitrim.takes_discards(mapper.by_name(volume.lv.device_name)):
        return "its encryption was opened without discards. It is trimmed once it has been staged anew"
    return "its filesystem or device takes no discards"


def _trim(mount: Mount, stop: threading.Event) -> bool:
    """It pauses between slices, so it uses at most half of the disks' time."""
    resumed = time.monotonic()
    for _ in fitrim.trim(mount):
        if stop.wait(min(time.monotonic() - resumed, 1.0)):
            return False
        resumed = time.monotonic()
    return True
