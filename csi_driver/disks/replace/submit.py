"""Giving and cancelling orders. Whoever serves the group carries them out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from csi_driver.disks.discovery import claim
from csi_driver.disks.replace.validate import Proposal
from csi_driver.errors import Busy
from csi_driver.host import contents, locks
from csi_driver.lvm.changes import commands
from csi_driver.metadata import orders
from csi_driver.node import ownership
from csi_driver.node.group import Group
from csi_driver.node.inventory import Inventory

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


def give(proposal: Proposal) -> None:
    """The label comes first. It changes nothing in the group, and is recognised if this is cut off."""
    newcomer, vg = proposal.newcomer, proposal.before.vg
    if newcomer and not newcomer.match.label:
        with contents.pinned(newcomer.match.device):
            if not claim.label(newcomer, proposal.order.onto):
                raise Busy(f"{newcomer.match.device.path} has just been written to")
    if vg.tags != proposal.ordered.vg.tags:
        commands.retag_group(vg, vg.tags, proposal.ordered.vg.tags)
    ownership.wake_driver(vg.name)


def cancel(inventory: Inventory, disk: str) -> None:
    """What has been moved or rebuilt stays so, and a new disk stays in the group."""
    vg = inventory.vg
    commands.retag_group(vg, orders.tags_to_end(vg.tags, disk), set())
    ownership.wake_driver(vg.name)
