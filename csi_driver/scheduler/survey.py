"""On a node: reading its groups into a report."""

import msgspec

from csi_driver.capacity.layouts import layout_of
from csi_driver.config import StorageClass, Thin
from csi_driver.errors import HeadroomError
from csi_driver.lvm.state import VolumeGroup
from csi_driver.scheduler.report import MAX_LISTED, MAX_NAME_CHARS, ClassReport, Listed, Report
from csi_driver.volumes import ids, space
from csi_driver.volumes.books import disks_of
from csi_driver.volumes.group import Group
from csi_driver.volumes.inventory import Inventory, Volume
from csi_driver.volumes.records import State
from csi_driver.volumes.settling import read_settled
from csi_driver.volumes.store import Store


def survey(store: Store) -> Report:
    classes: dict[str, ClassReport] = {}
    for group in store.groups.values():
        try:
            inventory = read_settled(store, group)
        except HeadroomError as error:
            classes |= dict.fromkeys(group.classes, ClassReport(obstacle=str(error)[:256]))
        else:
            classes |= {name: _class_report(group, inventory, name) for name in group.classes}
    # A volume that is cut from its list is still in the figures, so the ledger errs on the safe side.
    left = MAX_LISTED
    for name, each in classes.items():
        classes[name] = msgspec.structs.replace(each, volumes=each.volumes[:left])
        left = max(0, left - each.count)
    return Report(store.node_id, store.config.default_class or "", classes)


def _class_report(group: Group, inventory: Inventory | None, name: str) -> ClassReport:
    figures = space.figures_in(group, inventory, name)
    if inventory is None:
        return ClassReport(obstacle=figures.obstacle)
    settings, vg = group.classes[name], inventory.vg
    layout = layout_of(settings.layout)
    # As in the figures, what is being built is left out.
    volumes = tuple(
        _listed(volume)
        for volume in inventory.volumes.values()
        if volume.record.class_name == name
        and volume.record.kind is not ids.Kind.SCRATCH
        and volume.record.state is not State.BUILDING
    )
    return ClassReport(
        total=figures.total,
        available=figures.available,
        step=figures.step,
        obstacle=figures.obstacle,
        max_volumes=settings.max_volumes,
        count=len(volumes),
        volumes=volumes,
        shares_with=tuple(
            other
            for other, theirs in group.classes.items()
            if other != name and _stock(vg, settings) & _stock(vg, theirs)
        ),
        legs=layout.legs,
        data_legs=layout.data_legs,
        metadata_bytes=layout.legs * layout.metadata_extents * vg.extent_bytes,
    )


def _listed(volume: Volume) -> Listed:
    name = volume.record.name
    # The sidecars' names are short. A deleted volume's name is free, and may be given again.
    of_use = not volume.record.deleted and len(msgspec.json.encode(name)) <= MAX_NAME_CHARS
    return Listed(volume.lv.name, name if of_use else "", volume.size_bytes)


def _stock(vg: VolumeGroup, settings: StorageClass) -> set[str]:
    """What a class draws on."""
    if isinstance(settings.layout, Thin):
        return {f"pool {settings.layout.pool}"}
    return set(disks_of(vg, settings))
