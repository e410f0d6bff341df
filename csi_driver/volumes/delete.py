"""Deleting volumes and snapshots."""

from contextlib import suppress

from csi_driver.engine import MustStay, Runner
from csi_driver.errors import Busy, WrongState
from csi_driver.host import mapper
from csi_driver.metadata import Event, State, ids
from csi_driver.node import Volume
from csi_driver.volumes.attach import attachments, ceilings, layers
from csi_driver.volumes.wipe import wipe_job
from csi_driver.waiting import time_left


def delete(runner: Runner, id_: str, kind: ids.Kind) -> None:
    if ids.kind_of(id_) is not kind:
        return
    with runner.node.operations.locks.hold(id_):
        volume = runner.node.lookup.find(id_)
        if id_ in runner.node.operations.building:
            raise Busy(f"{id_} is still being created")
        if volume is None or volume.record.deleted:
            return
        if volume.visible and kind is ids.Kind.VOLUME:
            refuse_in_use(volume)
        discard(runner, volume)


def refuse_in_use(volume: Volume) -> None:
    device = volume.lv.device_name
    if volume.lv.active is None or mapper.open_count(device) is None:
        return
    if held := attachments.mounts_of(volume.id):
        raise WrongState(f"{volume.id} is in use: it is mounted at {str(held[0].point)!r}")
    if any(volume.record.ceilings):
        ceilings.remove(volume.id)
    layers.close_unused(volume.id)
    if mapper.stays_open(device):
        # A call that had no time to wait cannot tell udev from a user.
        raise (WrongState if time_left.get()() > 0 else Busy)(f"{volume.id} is in use: its device is open")


def discard(runner: Runner, volume: Volume) -> None:
    """Take the volume out of every list now. What takes time is left to the background."""
    node, group = runner.node, runner.node.group_of(volume)
    with group.lock.held():
        current = group.cache.require().get(volume.id)
        if current is None or current.record.deleted:
            return
        if not _is_removed_at_once(runner, current):
            runner.writer.update(current, Event.DELETE)
            node.jobs.cancel(current.id)
    node.jobs.announce()


def _is_removed_at_once(runner: Runner, volume: Volume) -> bool:
    if volume.record.state is State.READY and wipe_job.method(runner.node, volume) == "none":
        with suppress(MustStay):
            runner.writer.remove(volume)
            return True
    return False
