"""How much of LVM's metadata area volumes take."""

from csi_driver.capacity.layouts import Layout
from csi_driver.metadata import volume_tags
from csi_driver.node.inventory import Inventory

# Upper bounds on LVM's metadata text, in bytes.
_LV_TEXT = 600
_SEGMENT_TEXT = 220
_STRIPE_TEXT = 40
_LATER_TAGS_TEXT = 64
# What a volume of Kubernetes takes.
_USUAL_LV_TEXT = 360
_USUAL_TAGS_TEXT = 400


def metadata_reserve_bytes(inventory: Inventory, layout: Layout) -> int:
    """Room for the wordiest next volume, spread over every free run, and for the tags that the volumes
    here may yet need. LVM also keeps the command line, and a copy of the tags on each leg's metadata."""
    parts = layout.metadata_extents * layout.legs
    runs = sum(len(disk.free) for disk in inventory.vg.disks.values())
    return (
        (2 + parts) * volume_tags.MAX_RECORD_BYTES
        + (2 + 2 * parts) * _LV_TEXT
        + runs * (_SEGMENT_TEXT + layout.legs * _STRIPE_TEXT)
        + len(inventory.volumes) * _LATER_TAGS_TEXT
    )


def volumes_in_metadata(inventory: Inventory, layout: Layout) -> int:
    """About how many more volumes LVM's metadata area holds, each of one segment with the usual tags."""
    parts = layout.metadata_extents * layout.legs
    each = (1 + parts) * _USUAL_TAGS_TEXT + (1 + 2 * parts) * _USUAL_LV_TEXT + _LATER_TAGS_TEXT
    spare = inventory.vg.metadata_free_bytes - metadata_reserve_bytes(inventory, layout)
    return max(0, spare // each + 1)
