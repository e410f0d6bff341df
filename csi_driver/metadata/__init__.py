"""What is stored in LVM's names and tags. docs/format.md describes it."""

from csi_driver.metadata.group_tags import GroupTags
from csi_driver.metadata.ids import Kind
from csi_driver.metadata.orders import Action, Order
from csi_driver.metadata.states import Event, State
from csi_driver.metadata.volume_tags import BLANK, FORMATTING, RAW, Record

__all__ = ["BLANK", "FORMATTING", "RAW", "Action", "Event", "GroupTags", "Kind", "Order", "Record", "State"]
