"""Making a group this node's, once no other node answers for it."""

import hashlib
import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from csi_driver.disks.imports import source
from csi_driver.engine import Writer
from csi_driver.errors import Unavailable, WrongState
from csi_driver.host import blocks, devices, state
from csi_driver.lvm import Disk, VolumeGroup, roll_call
from csi_driver.lvm.group_text import GroupText
from csi_driver.metadata import group_tags
from csi_driver.node.import_orders import ImportOrder

log = logging.getLogger(__name__)

# A roll call that is older is made again.
ANSWER_LASTS_SECONDS = 60.0
_MAX_WATCHED_RUNS = 256


class Taken(WrongState):
    """Another node has the group, so the import ends."""


def call_the_roll(writer: Writer, vg: VolumeGroup, order: ImportOrder) -> None:
    """Raise if another node shows any sign of using the group. The disks are left as they were."""
    if order.owner == order.node:
        return
    here = [disk for disk in vg.disks.values() if disk.is_here]
    question, deadline = roll_call.QUESTION + order.node.encode(), time.monotonic() + roll_call.WAIT_SECONDS
    who = f"node {order.owner}" if order.owner else "another node"
    before = _fingerprint(vg, here)
    with ExitStack() as questions:
        for disk in here:
            questions.callback(writer.write_roll_call, disk, roll_call.read(disk))
            writer.write_roll_call(disk, question)
        while time.monotonic() < deadline:
            time.sleep(0.5)
            if any(roll_call.read(disk) != question for disk in here):
                raise Taken(f"{who} still serves these disks. Take them from it, or shut it down")
    if _fingerprint(vg, here) != before:
        raise Taken(f"{who} still writes to these disks. Take them from it, or shut it down")


def _fingerprint(vg: VolumeGroup, here: Sequence[Disk]) -> bytes:
    """For pods that go on while their driver is down. Arrays, pools and filesystems keep their state at the
    start of their extents."""
    digest = hashlib.sha256(repr(GroupText.all_on(here)).encode())
    runs = sorted({run for lv in vg.volumes.values() for run in (*lv.runs, *lv.inner_runs)})
    for run in (each for each in runs[:: len(runs) // _MAX_WATCHED_RUNS + 1] if vg.disks[each.disk].is_here):
        digest.update(blocks.head(Path(vg.disks[run.disk].path), vg.bytes_of(run).start))
    return digest.digest()


def disks_of(order: ImportOrder) -> list[Disk]:
    disks = source.disks_of(order.disks)
    if absent := order.disks.keys() - {disk.uuid for disk in disks}:
        raise Unavailable(f"{' and '.join(sorted(order.disks[uuid] for uuid in absent))} is not here")
    return disks


def group_on(disks: Sequence[Disk]) -> VolumeGroup:
    return source.group_on(source.devices_named([disk.path for disk in disks]).values())


def take(writer: Writer, order: ImportOrder, disks: Sequence[Disk]) -> None:
    """Give the group the name and the UUID that the order has for it, and this node as its owner."""
    texts = [(text, group_tags.parse(text.tags).owner) for text in GroupText.all_on(disks)]
    if any(text.uuid == order.into for text, _ in texts):
        return
    for text, owner in texts:
        if (text.uuid, owner) not in (
            (order.source, order.owner),
            (order.source, ""),
            (order.uuid, order.node),
        ):
            raise Taken(f"its disks now hold the group {text.name} of node {owner or 'unknown'}")
    taken = [text for text, owner in texts if (text.uuid, owner) == (order.uuid, order.node)]
    if len(taken) == len(texts):
        return
    if not taken and not 0 <= time.time() - order.asked < ANSWER_LASTS_SECONDS:
        call_the_roll(writer, group_on(disks), order)
    if not taken:
        writer.remove_devices(order.source)
        # What this node once knew of the group is out of date.
        for kind in ("zeros", "missing", "commits"):
            state.forget(f"{kind}/{order.source}.json")
    text = max(taken or [text for text, _ in texts], key=lambda each: each.sequence)
    tags = replace(group_tags.parse(text.tags), owner=order.node).to_store()
    if order.uuid == order.source and (vg := group_on(disks)).writable:
        writer.retag_incoming(vg, tags)
    else:
        writer.take_group(text.renamed(order.name, order.uuid).with_tags(tags), disks)
    log.info("took volume group %s on %s", text.name, devices.printable(", ".join(order.disks.values())))
