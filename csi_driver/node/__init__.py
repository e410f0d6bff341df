"""The groups of this node as they were last read, and the locks on them."""

from csi_driver.node.group import Classes, Group
from csi_driver.node.inventory import Inventory, Projection, Volume, derived, lasting
from csi_driver.node.jobs import Pending
from csi_driver.node.node import Gone, Node
from csi_driver.node.timetable import Attempt

__all__ = [
    "Attempt",
    "Classes",
    "Gone",
    "Group",
    "Inventory",
    "Node",
    "Pending",
    "Projection",
    "Volume",
    "derived",
    "lasting",
]
