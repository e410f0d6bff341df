"""On a node: reading its groups into a report."""

from collections.abc import Mapping, Sequence

import msgspec

from csi_driver.capacity import Hints, headers, layout_of, per_disk
from csi_driver.capacity.choice import Choice
from csi_driver.capacity.thick import ThickLedger
from csi_driver.classes import backend_of, capacity_in, hint_rules, rivals_of, space
from csi_driver.errors import HeadroomError
from csi_driver.kubernetes import report
from csi_driver.kubernetes.report import ClassReport, Hinted, Listed, Report
from csi_driver.node import Group, Inventory, Node, Volume
from csi_driver.work.due import read_settled


def situation_of(group: Group) -> object:
    """It differs once any thread has read a change to the group, or the loss of a disk. It reads nothing."""
    last = group.cache.last
    return last and (last.vg.sequence, last.vg.missing_disks, group.cache.is_gone)


def collect(node: Node, hints: Mapping[str, Sequence[Hints]]) -> Report:
    """`hints` has, by class, the sets of required hints to give figures for."""
    classes: dict[str, ClassReport] = {}
    classless: list[str] = []
    created: dict[str, int] = {}
    for group in node.groups.values():
        try:
            inventory = read_settled(node, group)
            complete = inventory is not None or group.record.is_given_up
        except HeadroomError as error:
            obstacle = str(error)[: report.MAX_OBSTACLE_CHARS]
            classes |= dict.fromkeys(group.classes, ClassReport(obstacle=obstacle))
        else:
            for name in group.classes:
                found = _class_report(node, group, inventory, name, hints.get(name, ()))
                classes[name] = msgspec.structs.replace(found, group=group.name, complete=complete)
            if inventory:
                classless += _classless(group, inventory)
                created |= {lv.name: lv.created for lv in inventory.vg.volumes.values()}
    # The ledger takes an older volume to be in the figures, and needs to be told only of the newer ones.
    names = [each.lv_name for found in classes.values() for each in found.volumes]
    newest = set(sorted(names, key=created.__getitem__)[-report.MAX_LISTED :])
    left = report.MAX_LISTED - len(newest)
    for name, each in classes.items():
        complete = each.complete and len(names) + len(classless) <= report.MAX_LISTED
        volumes = tuple(volume for volume in each.volumes if volume.lv_name in newest)
        classes[name] = msgspec.structs.replace(each, volumes=volumes, complete=complete)
    return Report(
        node.node_id, node.config.default_class or "", classes, node.location, tuple(classless[:left])
    )


def _classless(group: Group, inventory: Inventory) -> list[str]:
    volumes = (each for each in inventory.volumes.values() if each.record.class_name not in group.classes)
    return [*(each.lv.name for each in volumes if each.visible), *inventory.unreadable]


def _class_report(
    node: Node, group: Group, inventory: Inventory | None, name: str, hints: Sequence[Hints]
) -> ClassReport:
    figures = space.figures_in(group, inventory, name)
    if inventory is None:
        return ClassReport(obstacle=figures.obstacle)
    settings, vg = group.classes[name], inventory.vg
    layout = layout_of(settings.layout)
    header = headers.for_new_volumes(settings, figures.step)
    # As in the figures, what is being built is left out.
    volumes = tuple(_listed(each) for each in inventory.of_class(name) if each.id not in inventory.half_built)
    later = capacity_in(group, inventory, name, space.leaving_ids(inventory) | inventory.half_built)
    pool = backend_of(settings).pool_name(settings)
    return ClassReport(
        total=figures.total,
        available=figures.available,
        granted=sum(each.size_bytes for each in volumes),
        step=figures.step,
        obstacle=figures.obstacle,
        max_volumes=settings.max_volumes,
        count=len(volumes),
        volumes=volumes,
        shares_with=rivals_of(vg, group.classes, name),
        legs=layout.legs,
        data_legs=layout.data_legs,
        metadata_bytes=layout.legs * (layout.metadata_extents * vg.extent_bytes + header // layout.data_legs),
        hinted={str(each): _hinted(node, group, inventory, name, each) for each in hints},
        returning=max(0, later.figures.available - figures.available),
        spare=max(0, later.lendable_bytes - later.figures.available * layout.legs // layout.data_legs),
        pool=f"{group.name}/{pool}" if pool else "",
    )


def _listed(volume: Volume) -> Listed:
    name = volume.record.name
    # The sidecars' names are short. A deleted volume's name is free, and may be given again.
    of_use = not volume.record.deleted and len(msgspec.json.encode(name)) <= report.MAX_NAME_CHARS
    return Listed(volume.lv.name, name if of_use else "", volume.size_bytes)


def _hinted(node: Node, group: Group, inventory: Inventory, name: str, hints: Hints) -> Hinted:
    if reason := hint_rules.unmet(node, hints):
        return Hinted(obstacle=reason[: report.MAX_OBSTACLE_CHARS])
    available = space.figures_in(group, inventory, name, hints).available
    ledger = capacity_in(group, inventory, name).ledger
    if ledger is None or not hints.values("apart"):
        return Hinted(available)
    return Hinted(available, apart=sizes_apart(ledger, hint_rules.choice_of(inventory, hints)))


def sizes_apart(ledger: ThickLedger, choice: Choice) -> tuple[int, ...]:
    """A leg takes one disk wherever one is enough, but it may be any such disk. So in whatever order N
    volumes are made, they fit apart if each leg has N disks that would each hold the largest."""
    free = per_disk(choice.allowed(ledger.pool.offered))
    legs = (sorted((free[disk] for disk in share), reverse=True) for share in ledger.shares)
    extents = (min(nth) - ledger.slot_extents for nth in zip(*legs, strict=False))
    return tuple(each * ledger.step for each in extents if each > 0)[1 : report.MAX_APART]
