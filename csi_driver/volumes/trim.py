"""Trimming a class's mounted filesystems, so that the space of deleted files goes back to the pool."""

import errno
import logging
from collections.abc import Iterator
from dataclasses import dataclass

from csi_driver.engine import Context, Job
from csi_driver.host import fitrim
from csi_driver.host.mount_table import Mount
from csi_driver.metadata import State
from csi_driver.node import Group, Node, Volume
from csi_driver.node.pace import Pace, Urgency
from csi_driver.volumes.attach import encryption

log = logging.getLogger(__name__)

# The time of the last trim is not stored, and a driver may be restarted more often than `trimEvery`.
FIRST_SECONDS = 600.0


class _Untrimmed(dict[str, set[str]]):
    """By class, the IDs of the volumes whose last trim failed, which has been logged."""


@dataclass(frozen=True)
class Trim(Job):
    """One volume at a time. It takes no operation lock, so no call is refused for it."""

    class_name: str

    kind = "trim"

    def run(self, context: Context) -> None:
        try:
            own = context.inventory.of_class(self.class_name)
            volumes = [volume for volume in own if volume.record.state is State.READY]
            failing = context.group.kept(_Untrimmed).setdefault(self.class_name, set())
            failing &= {volume.id for volume in volumes}
            mounts = fitrim.writable_mounts()
            for volume in volumes:
                try:
                    device = volume.data_device()
                    if device and (mount := mounts.get(device.uuid)):
                        _trim(mount, Pace({context.group: volume.vg.disks_under(volume.lv)}, context.stop))
                        failing.discard(volume.id)
                except OSError as error:
                    if volume.id not in failing:
                        log.warning("cannot trim %s: %s", volume.id, _cause(volume, error))
                    failing.add(volume.id)
        finally:
            every = context.group.classes[self.class_name].trim_every
            context.node.jobs.timetable.put_off(self.describe(), every or 0)


def due(node: Node, group: Group) -> Iterator[Job]:
    for name, settings in group.classes.items():
        job, every = Trim(f"class {name}", name), settings.trim_every
        if every and node.jobs.timetable.has_come(job.describe(), min(every, FIRST_SECONDS)):
            yield job


def _cause(volume: Volume, error: OSError) -> str | None:
    if error.errno not in (errno.EOPNOTSUPP, errno.ENOTTY):
        return error.strerror
    return encryption.why_no_discards(volume) or "its filesystem or device takes no discards"


def _trim(mount: Mount, pace: Pace) -> None:
    for _ in fitrim.trim(mount):
        pace.after(0, lambda: Urgency.CHORE)
