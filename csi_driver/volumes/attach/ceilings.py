"""Holding a staged volume to its ceilings on I/O, over all the pods that use it.

The rule is on the device that has the volume's data. A read-only view passes its reads on to that.
"""

import logging
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial

from csi_driver.engine import Periodic
from csi_driver.errors import Busy, WrongState
from csi_driver.host import mapper, throttle
from csi_driver.metadata import ids
from csi_driver.node import Node, Volume
from csi_driver.volumes.attach import attachments

log = logging.getLogger(__name__)

LOOK_SECONDS = 30.0


def require(volume: Volume) -> None:
    if any(volume.record.ceilings) and (why := throttle.obstacle()):
        message = f"{volume.id} has ceilings on its I/O, which cannot be enforced: {why}"
        if not throttle.is_off():
            raise WrongState(
                f"{message}. Name the pods' cgroup with --io-cgroup, or set that to {throttle.OFF}"
            )
        log.warning("%s", message)


def impose(volume: Volume) -> None:
    """With the volume's operation lock held."""
    if any(volume.record.ceilings) and not throttle.is_off() and (device := volume.data_device()):
        throttle.put(device, volume.record.ceilings.enforceable())


def lifted(volume: Volume) -> AbstractContextManager[None]:
    """For a step that uses the volume or its filesystem. The driver's own pod is in the cgroup too."""
    return throttle.lifted(volume.data_device()) if any(volume.record.ceilings) else nullcontext()


def remove(id_: str) -> None:
    """If the volume is mounted nowhere. The driver's own pod is in the cgroup too, and may wipe it."""
    devices = map(mapper.by_number, mapper.numbers_named(f"-{ids.lv_name_of(id_)}"))
    for device in filter(None, devices):
        if any(throttle.of(device)) and not attachments.mounts_of(id_):
            throttle.put(device, throttle.NONE)


def keep(node: Node) -> None:
    """From now on, set the rules again where they are missing, as when the cgroup has been made anew."""
    if not throttle.is_off():
        Periodic("hold the volumes to their ceilings", partial(_restore, node)).start(node)


def _restore(node: Node) -> float:
    for volume in [each for each in node.lookup.known() if any(each.record.ceilings)]:
        device, wanted = volume.data_device(), volume.record.ceilings.enforceable()
        if device and throttle.of(device) != wanted and attachments.mounts_of(volume.id):
            with suppress(Busy), node.operations.locks.hold(volume.id):
                if attachments.mounts_of(volume.id):
                    impose(volume)
    return LOOK_SECONDS
