"""Giving and cancelling orders. Whoever serves the group carries them out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from csi_driver.disks.discovery import claim
from csi_driver.disks.replace import disk_steps
from csi_driver.disks.replace.validate import Proposal
from csi_driver.engine import Writer
from csi_driver.errors import Busy
from csi_driver.host import contents, locks
from csi_driver.lvm import redundancy
from csi_driver.node import Group, Inventory, ownership

LOCK_SECONDS = 30.0


@contextmanager
def alone(group: Group) -> Iterator[None]:
    """From the plan to the order. The first lock is for all groups, since they may share standby disks."""
    with _lock("orders"), _lock(f"disks.{group.name}"):
        yield


def _lock(name: str) -> BinaryIO:
    if file := locks.lock_within(name, LOCK_SECONDS):
        return file
    raise Busy("another Headroom process is giving an order or taking a disk")


def give(writer: Writer, proposal: Proposal) -> None:
    """The label comes first. It changes nothing in the group, and is recognised if this is cut off."""
    newcomer, vg = proposal.newcomer, proposal.before.vg
    if newcomer and not newcomer.match.label:
        with contents.pinned(newcomer.match.device):
            if not claim.label(writer, newcomer, proposal.order.onto):
                raise Busy(f"{newcomer.match.device.path} has just been written to")
    writer.update_group(vg, proposal.tags)
    ownership.wake_driver(vg.name)


def accept_old_data(writer: Writer, group: Group, inventory: Inventory, proposal: Proposal) -> None:
    """`give` for a disk that is taken back although it is stale. No order holds that consent, so that none
    outlasts the command."""
    vg, disk = inventory.vg, proposal.order.disk
    writer.overrule_absent_disks(vg)
    give(writer, proposal)
    if vg.disks[disk].missing:
        disk_steps.restore(writer, vg, [proposal.order])
    redundancy.accept_stale(group.cache.require().vg, disk)
    ownership.wake_driver(group.name)


def cancel(writer: Writer, inventory: Inventory, disk: str) -> None:
    """What has been moved or rebuilt stays so, and a new disk stays in the group."""
    vg = inventory.vg
    writer.update_group(vg, inventory.tags.with_order_ended(disk))
    ownership.wake_driver(vg.name)
