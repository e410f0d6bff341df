"""Allocating a volume or more of one, and checking that LVM took the extents that it was given."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec

from csi_driver.capacity.extents import Leg, merged
from csi_driver.capacity.layouts import layout_of
from csi_driver.errors import HeadroomError, ProgramFailed, WrongState
from csi_driver.host import filesystems
from csi_driver.lvm import commands, settings
from csi_driver.lvm.model import VolumeGroup
from csi_driver.volumes.state import ids
from csi_driver.volumes.backends import sectors
from csi_driver.volumes.backends.class_capacity import ClassCapacity
from csi_driver.volumes.state.group import Group
from csi_driver.volumes.state.inventory import Volume
from csi_driver.volumes.state.records import Record, State
from csi_driver.volumes.reconcile.changes import settled
from csi_driver.volumes.state.store import Store

log = logging.getLogger(__name__)


@contextmanager
def under_construction(store: Store, group: Group, id_: str) -> Iterator[None]:
    """Keep recovery away from a volume while it is built. If that fails, recovery is the clean-up."""
    try:
        with store.operations.building.hold(id_):
            yield
    except HeadroomError as failure:
        if isinstance(failure, ProgramFailed) or (group.cache.last and id_ in group.cache.last.volumes):
            try:
                with group.lock.held():
                    settled(store, group)
            except HeadroomError as error:
                log.warning("%s is half built, and will be removed later: %s", id_, error)
        raise


def allocate(group: Group, vg: VolumeGroup, capacity: ClassCapacity, record: Record, size_bytes: int) -> Volume:
    """With the group locked: make a volume that the books have room for. One that is to be ready is so
    from its first command if that is also its last, and else only once it is whole."""
    name, layout = ids.lv_name_of(record.id), layout_of(group.classes[record.class_name].layout)
    building = msgspec.structs.replace(record, state=State.BUILDING)
    if capacity.ledger is None:
        commands.create_thin(vg, name, building.tags(), layout, size_bytes)
        return group.update(group.cache.reread(record.id), state=record.state)
    placement = capacity.ledger.place(size_bytes, capacity.choice)
    # Stale signatures go now, so that any found before the first format are someone's data.
    clear = record.kind is ids.Kind.VOLUME and settings.current().activation
    whole_at_once = not clear and layout.legs == 1 and len(placement.data[0]) == 1
    commands.create_thick(vg, name, (record if whole_at_once else building).tags(), layout, placement, clear)
    volume = _checked(group.cache.reread(record.id), size_bytes, placement.legs)
    if clear:
        filesystems.clear_signatures(volume.open_device().path)
    return group.update(volume, state=record.state)


def enlarge(group: Group, capacity: ClassCapacity, volume: Volume, size_bytes: int) -> Volume:
    """With the group locked: grow a volume to a size that the books have room for."""
    if capacity.ledger is None:
        commands.extend_thin(volume.lv, size_bytes)
        return group.cache.reread(volume.id)
    placement = capacity.ledger.extend(volume.held, size_bytes - volume.size_bytes, capacity.choice)
    sectors.refuse_growth_onto(volume, {run.disk for leg in placement.legs for run in leg})
    commands.extend_thick(volume.vg, volume.lv.name, capacity.ledger.layout, placement.steps())
    legs = [old + new for old, new in zip(volume.lv.legs, placement.legs, strict=True)]
    return _checked(group.cache.reread(volume.id), size_bytes, legs)


def _checked(volume: Volume, size_bytes: int, legs: Sequence[Leg]) -> Volume:
    built, planned = (sorted(map(merged, each)) for each in (volume.lv.legs, legs))
    if built != planned or volume.size_bytes != size_bytes:
        raise WrongState(f"LVM did not lay out {volume.lv.full_name} as it was told: {built} for {planned}")
    return volume
