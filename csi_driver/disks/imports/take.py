"""Making a group this node's, once no other node answers for it."""

import hashlib
import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from csi_driver.disks.discovery import blank
from csi_driver.disks.imports import source
from csi_driver.engine import Writer
from csi_driver.errors import Unavailable, WrongState
from csi_driver.host import blocks, devices, state
from csi_driver.lvm import Disk, VolumeGroup, hidden, roll_call
from csi_driver.lvm.group_text import GroupText
from csi_driver.metadata import group_tags
from csi_driver.node.import_orders import ImportOrder

log = logging.getLogger(__name__)

# A roll call that is older is made again.
ANSWER_LASTS_SECONDS = 60.0
_MAX_WATCHED_RUNS = 256
# The former node may have gone on with only the disks that are absent. Should one of them return, its
# metadata must not seem the newer.
_UNSEEN_COMMITS = 10_000_000


class Taken(WrongState):
    """Another node has the group, so the import ends."""


def call_the_roll(writer: Writer, vg: VolumeGroup, order: ImportOrder) -> None:
    """Raise if another node shows any sign of using the group. The disks are left as they were."""
    if order.former_node == order.node:
        return
    here = [disk for disk in vg.disks.values() if disk.is_here]
    question, deadline = roll_call.QUESTION + order.node.encode(), time.monotonic() + roll_call.WAIT_SECONDS
    who = f"node {order.former_node}" if order.former_node else "another node"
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
    texts, owners = GroupText.all_on(disks), source.owners_on(disks)
    if order.into in owners:
        return
    for uuid, owner in owners.items():
        if (uuid, owner) != (order.uuid, order.node) and order.sources.get(uuid) != owner:
            raise Taken(f"its disks now hold another group, of node {owner or 'unknown'}")
    taken = [it for it in texts if (it.uuid, group_tags.parse(it.tags).owner) == (order.uuid, order.node)]
    text = max(taken or texts, key=lambda each: each.sequence)
    if len(taken) == len(texts) and not text.is_exported and hidden.is_own(text.system_id):
        return
    if not taken and not 0 <= time.time() - order.asked < ANSWER_LASTS_SECONDS:
        call_the_roll(writer, group_on(disks), order)
    for uuid in () if taken else order.sources:
        writer.remove_devices(uuid)
        # What this node once knew of the group is out of date.
        for kind in ("zeros", "missing", "commits"):
            state.forget(f"{kind}/{uuid}.json")
    tags = replace(group_tags.parse(text.tags), owner=order.node).to_store()
    if absent := text.disk_sizes.keys() - order.disks.keys():
        text = text.ahead_by(_UNSEEN_COMMITS)
    if text.uuid != order.uuid:  # They would come back as members, with another group's metadata.
        text = text.with_disks_renamed({uuid: blank.new_uuid() for uuid in absent})
    writer.take_group(text.renamed(order.name, order.uuid).with_tags(tags), disks, texts)
    log.info("took volume group %s on %s", text.name, devices.printable(", ".join(order.disks.values())))
