"""Keeping a group to one node, where others can see its disks too.

The group's tags name its node, and every other node refuses it. Before `headroom import` changes that name,
it asks on the disks whether the node is still there, and the driver answers.
"""

import itertools
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from csi_driver.engine import Context, Periodic, Step, Writer
from csi_driver.lvm import roll_call
from csi_driver.lvm.cache.ondisk import Unreadable
from csi_driver.node import Attempt, Group, Inventory, Node

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RecordOwner(Step):
    node_label: str

    def describe(self, inventory: Inventory) -> str:
        return f"mark group {inventory.vg.name} as this node's"

    def attempt(self, inventory: Inventory) -> Attempt:
        return Attempt(self.describe(inventory), inventory.vg.sequence)

    def run(self, context: Context) -> None:
        context.writer.update_group(context.vg, replace(context.inventory.tags, owner=self.node_label))


def due(inventory: Inventory, node_label: str) -> Iterator[Step]:
    """A group that is read at all has no owner, or this node under an earlier name. A commit while a disk is
    away would leave that one stale."""
    if inventory.tags.owner != node_label and inventory.vg.writable and not inventory.vg.missing_disks:
        yield RecordOwner(node_label)


def answer_roll_calls(node: Node, writer: Writer, group: Group) -> None:
    """On a thread of its own, so that no work on the group keeps the answer from coming."""
    turns = itertools.count()

    def look() -> float:
        vg = group.cache.last.vg if group.cache.last and not group.cache.is_gone else None
        here = [disk for disk in vg.disks.values() if disk.is_here] if vg else []
        turn = next(turns) % max(1, len(here))
        for disk in (*here[turn:], *here[:turn]):
            with suppress(Unreadable, OSError):
                if vg and (asker := roll_call.asker_in(roll_call.read(disk))):
                    log.warning(
                        "node %r wants to import volume group %s, which this node serves", asker, vg.name
                    )
                    writer.answer_roll_call(vg, disk, node.node_label)
                break
        return roll_call.LOOK_SECONDS

    Periodic(f"answer for volume group {group.name}", look).start(node)
