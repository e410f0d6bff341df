"""The values that a report of LVM would give, for the tests of the pure code that reads them."""

from pathlib import Path

from csi_driver.capacity.extents import merged
from csi_driver.lvm.model import Disk, LogicalVolume, VolumeGroup
from csi_driver.metadata.states import State
from csi_driver.metadata.volume_tags import Record
from csi_driver.node.inventory import Inventory
from tests.pools import EXTENT, GIB


def id_of(kind, number):
    return f"{kind}_{number:024x}.node"


def record(kind, number, state=State.READY, class_name="main", layout="linear", **fields):
    return Record(id_of(kind, number), state, class_name, layout, "zero", **fields)


def logical_volume(name, tags=frozenset(), size_bytes=EXTENT, legs=(), **fields):
    usual = {"segment_type": "linear", "pool": "", "origin": "", "active": True, "is_open": False}
    usual |= {"is_suspended": False, "health": "", "zeroes_new_blocks": True}
    usual |= dict.fromkeys(("sync_percent", "data_percent", "metadata_percent"))
    return LogicalVolume((), "vg", name, name, Path(name), tags, size_bytes, legs=legs, **usual | fields)


def ours(of, **fields):
    return logical_volume(of.id.partition(".")[0], of.tags(), **fields)


def inventory_of(volumes, disks=("d",), free=(), tags=frozenset(), missing=(), writable=True):
    free = merged(free)
    by_name = {
        name: Disk(
            name,
            f"/dev/{name}",
            frozenset(),
            True,
            name in missing,
            tuple(run for run in free if run.disk == name),
        )
        for name in disks
    }
    lvs = {lv.name: lv for lv in volumes}
    return Inventory(
        VolumeGroup((), "vg", "uuid", 1, frozenset(tags), EXTENT, GIB, 0, writable, by_name, lvs)
    )
