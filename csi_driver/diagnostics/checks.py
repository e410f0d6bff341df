"""Whether a node is fit to serve its classes, and what to do where it is not."""

from collections.abc import Iterator

from csi_driver.capacity import layout_of
from csi_driver.classes import backend_of, rivals_of
from csi_driver.classes.capacity import volumes_in_metadata
from csi_driver.classes.thin import sized_pools
from csi_driver.config import StorageClass
from csi_driver.diagnostics import disks, health, host_checks
from csi_driver.diagnostics.abilities import FEATURES, Abilities
from csi_driver.diagnostics.host_checks import Finding
from csi_driver.diagnostics.overview import class_row
from csi_driver.disks.discovery.scan import FOR_THE_RECORD
from csi_driver.errors import HeadroomError
from csi_driver.health import device_health
from csi_driver.health.conditions import Condition, Level
from csi_driver.host import throttle
from csi_driver.host.filesystems import DEFAULT_FILESYSTEM, FILESYSTEMS
from csi_driver.lvm import settings
from csi_driver.lvm.advice import FOR_SHARED_DISKS, FOR_STALE_METADATA, for_lost_group
from csi_driver.node import Group, Inventory, Node, import_orders
from csi_driver.node.ownership import NotOurs
from csi_driver.volumes.volume_names import claim_of

_START_THE_DRIVER = "Start `headroom serve`. If it runs, its log says why."


def check(node: Node) -> Iterator[Finding]:
    try:
        abilities = Abilities()
    except (HeadroomError, OSError) as error:
        advice = "Install lvm2, run this as root, and see `lvmconfig --validate`."
        yield Finding("error", "LVM", str(error), advice)
        return
    yield from _tools(node, abilities)
    yield from host_checks.of_node()
    present = False
    for group in node.groups.values():
        subject = f"group {group.name}"
        try:
            inventory = group.cache.read(report=True)
        except NotOurs as error:
            yield Finding("error", subject, str(error), FOR_SHARED_DISKS)
            continue
        except HeadroomError as error:
            advice = f"See what `vgs {group.name}` says, and the kernel's log."
            yield from _hidden(group, "error") or [Finding("error", subject, str(error), advice)]
            continue
        if inventory is None:
            if stale := group.cache.stale:
                present = True
                yield Finding("error", subject, stale.reason, FOR_STALE_METADATA)
            elif causes := _hidden(group, "warning"):
                yield from causes
            elif group.patterns:
                plan = disks.plan_of(node, group)
                present = present or bool(plan.due)
                message = f"it is not on this node: {plan.absence.message}"
                is_lost = plan.survey.known.has_group and not plan.due
                yield Finding("error" if is_lost else "warning", subject, message, plan.absence.advice)
            elif group.record.served():
                yield Finding("error", subject, "every disk of it is missing", for_lost_group(group.name))
            else:
                message = "it is not on this node, so its classes have no capacity"
                advice = f"If it should be, run `vgcreate {group.name} DISK...`."
                yield Finding("warning", subject, message, advice)
            continue
        present = True
        yield from host_checks.of_namesakes(group.name)
        yield from host_checks.of_unwritable(inventory.vg)
        if any(lv.parts[0].is_raid for lv in inventory.vg.volumes.values()) and not group.patterns:
            yield from _stale_legs(group)
        absent = not all(disk.is_here for disk in inventory.vg.disks.values())
        if (absent or not inventory.vg.writable) and (causes := _hidden(group, "error")):
            # The disks are here, so advice on replacing them would mislead.
            yield from causes
            continue
        yield from _group(node, group, inventory)
        yield from host_checks.of_backup(inventory.vg)
        for uuid, disk in inventory.vg.disks.items():
            if unused := disks.unused_room(group, inventory.vg, uuid):
                yield Finding("warning", subject, f"{disk.path}: {unused.message}", unused.advice)
        if order := import_orders.read(group.name):
            message = f"an import is under way{order.trouble and f', and cannot go on: {order.trouble}'}"
            yield Finding(
                "warning", subject, message, "Repeat `headroom import` to follow it, or add --cancel."
            )
        if group.patterns:
            yield from _listed(node, group)
        if group.settings.standby:
            yield _standby(node, group)
        for name in group.classes:
            yield from _class(group, inventory, name, abilities)
    yield _ceilings(node)
    if not present:
        listed = any(group.patterns for group in node.groups.values())
        advice = "See `headroom disks`." if listed else "Create a group, or correct `volumeGroup`."
        yield Finding("error", "node", "no class has a group here", advice)


def _ceilings(node: Node) -> Finding:
    count = sum(volume.visible and any(volume.record.ceilings) for volume in node.lookup.known())
    if (why := throttle.obstacle()) is None:
        return Finding("ok", "I/O ceilings", "they can be enforced")
    if not count:
        return Finding("ok", "I/O ceilings", f"no volume has any, and they cannot be enforced: {why}")
    level: Level = "warning" if throttle.is_off() else "error"
    message = f"those of {count} volume{'s' * (count > 1)} cannot be enforced: {why}"
    return Finding(level, "I/O ceilings", message, "Name the pods' cgroup v2 with --io-cgroup.")


def _listed(node: Node, group: Group) -> Iterator[Finding]:
    plan, subject = disks.plan_of(node, group), f"group {group.name}"
    if cause := group.record.why_not_kept():
        yield Finding("warning" if plan.survey.known.uuid else "error", subject, cause, FOR_THE_RECORD)
    elif not plan.survey.known.uuid:
        message = f"it has no record in {group.record.path} yet"
        yield Finding("warning", subject, message, _START_THE_DRIVER)
    elif plan.fit and plan.obstacle:
        message = f"it does not take its blank disks: {plan.obstacle.message}"
        yield Finding("warning", subject, message, plan.obstacle.advice)


def _standby(node: Node, group: Group) -> Finding:
    subject, ready = f"group {group.name}", disks.standby_plan(node, group).fit
    if ready:
        return Finding("ok", subject, f"it has {len(ready)} blank standby disk{'s' * (len(ready) > 1)}")
    return Finding("warning", subject, "it has no blank standby disk", "Add one. See `headroom disks`.")


def _hidden(group: Group, level: Level) -> list[Finding]:
    return [Finding(level, f"group {group.name}", *cause) for cause in host_checks.of_hidden(group.name)]


def _tools(node: Node, abilities: Abilities) -> Iterator[Finding]:
    if not settings.current().activation:
        advice = "Set global/activation=1 in lvm.conf, unless this node is only for tests."
        yield Finding(
            "warning", "tools", "LVM has activation off, so no volume can be mounted or wiped", advice
        )
        return
    # What thin copies need, a thin class needs anyway, and its own finding says so.
    copies = {backend_of(each).copies_feature for each in node.config.classes.values()} - {"thin-copies"}
    encrypting = ["encryption"] * any(each.encrypted for each in node.config.classes.values())
    lacking = False
    for feature in (*FILESYSTEMS, *copies, *encrypting):
        if lacks := abilities.lacks(FEATURES[feature]):
            lacking = True
            level: Level = "error" if feature in (DEFAULT_FILESYSTEM, *encrypting) else "warning"
            yield Finding(level, "tools", f"{feature} cannot be used", _provide(lacks))
    if not lacking:
        yield Finding("ok", "tools", f"the programs and kernel modules for {', '.join(FILESYSTEMS)} are here")


def _stale_legs(group: Group) -> Iterator[Finding]:
    if cause := group.record.why_not_kept():
        message = f"{cause}, so a boot with only a stale leg would go unnoticed"
        yield Finding("warning", f"group {group.name}", message, FOR_THE_RECORD)


def _provide(lacks: list[str]) -> str:
    return f"Provide {', '.join(lacks)}."


def _group(node: Node, group: Group, inventory: Inventory) -> Iterator[Finding]:
    vg, subject = inventory.vg, f"group {group.name}"
    if trouble := device_health.of_group(vg):
        yield _of(subject, trouble)
    else:
        yield Finding(
            "ok", subject, f"its {len(vg.disks)} disks are here" if len(vg.disks) > 1 else "its disk is here"
        )
    yield _metadata(group, inventory)
    for problem in inventory.unreadable.values():
        advice = (
            "Run the version that made it. If someone has changed its tags, put them back with `lvchange`."
        )
        yield Finding("error", subject, problem, advice)
    used = {volume.record.class_name for volume in inventory.volumes.values() if not volume.record.serves}
    for name in sorted(used - set(group.classes)):
        message = f"it has volumes of class {name}, which is not configured on it, so they cannot grow"
        advice = "Configure the class again, or move the data and delete them."
        yield Finding("warning", subject, message, advice)
    examiner = health.Examiner(node)
    for volume in inventory.volumes.values():
        if volume.visible and (condition := examiner.condition_of(volume)).abnormal:
            finding = _of(f"volume {volume.id}", condition)
            finding.claim = claim_of(volume)
            yield finding


def _of(subject: str, condition: Condition) -> Finding:
    return Finding(condition.level, subject, condition.message, condition.advice)


def _metadata(group: Group, inventory: Inventory) -> Finding:
    """Each class takes its part of the area if it fills its slots."""
    taken, rooms = 0.0, []
    for name, each in group.classes.items():
        room = volumes_in_metadata(inventory, layout_of(each.layout))
        slots = each.max_volumes - len(inventory.of_class(name))
        taken += max(0, slots) / max(room, 0.5)
        rooms.append(f"{room} of class {name}")
    subject = f"group {group.name}"
    message = f"its metadata area has room for about {' or '.join(rooms)} more"
    if taken <= 1:
        return Finding("ok", subject, message)
    advice = "Lower maxVolumes, or make the group anew with a larger `vgcreate --metadatasize`."
    return Finding("warning", subject, f"{message}, which is fewer than maxVolumes allows", advice)


def _lacks(abilities: Abilities, settings: StorageClass) -> list[str]:
    own, below = map(layout_of, (settings.layout, backend_of(settings).extent_layout(settings)))
    return abilities.layout_lacks(own.kind) or abilities.layout_lacks(below.kind)


def _class(group: Group, inventory: Inventory, name: str, abilities: Abilities) -> Iterator[Finding]:
    subject, each = f"class {name}", group.classes[name]
    row = class_row(group, inventory, name)
    why = f"See `headroom explain {name}`, then change the disks or the class."
    if (pool_condition := health.of_class_pool(inventory.vg, each)).abnormal:
        yield _of(subject, pool_condition)
    elif lacks := _lacks(abilities, each):
        yield Finding("error", subject, f"this node cannot build its layout, {row.layout}", _provide(lacks))
    elif backend_of(each).pool_name(each) in sized_pools.to_come(inventory.vg, group.classes):
        yield Finding("warning", subject, row.note or "", _START_THE_DRIVER)
    elif not row.total:
        yield Finding(
            "error", subject, f"its total is zero: {row.note or 'nothing is left of its disks'}", why
        )
    elif not row.available:
        yield Finding("warning", subject, f"nothing is available: {row.note or 'it is full'}", why)
    if rivals := rivals_of(inventory.vg, group.classes, name):
        message = f"its ledger is not exact, as it shares space with {', '.join(rivals)}"
        advice = "Give each thick class a `share`, and each thin class a pool of its own."
        yield Finding("warning", subject, message, advice)
    else:
        yield Finding("ok", subject, "its ledger is exact")
