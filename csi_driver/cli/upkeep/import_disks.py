"""`headroom import`."""

import socket
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace
from rich.console import RenderableType

from csi_driver.cli import show
from csi_driver.cli.upkeep import follow, plans, volume_lists
from csi_driver.cli.upkeep.plans import ClassChange, Figures, StepRow
from csi_driver.cli.upkeep.replace import NOT_APPLIED
from csi_driver.cli.upkeep.volume_lists import VolumeEntry
from csi_driver.diagnostics import overview
from csi_driver.diagnostics.overview import Row
from csi_driver.disks.imports import import_job, source, take, validate
from csi_driver.disks.imports.validate import Proposal
from csi_driver.disks.replace import submit
from csi_driver.errors import Busy, InvalidRequest, WrongState
from csi_driver.host import devices
from csi_driver.lvm import roll_call
from csi_driver.lvm.cache import ondisk
from csi_driver.metadata import ids
from csi_driver.node import Group, Inventory, Node, import_orders, ownership
from csi_driver.node.import_orders import ImportOrder
from csi_driver.writer import LvmWriter


class Report(Row):
    volume_group: str
    # The node that had the disks, if their tags say so.
    former_node: str | None = None
    applied: bool = False
    done: bool = False
    steps: list[StepRow] = msgspec.field(default_factory=list)
    volumes: list[VolumeEntry] = msgspec.field(default_factory=list)
    classes: list[ClassChange] = msgspec.field(default_factory=list)
    # Why the work does not go on.
    trouble: str | None = None


def run(
    disks: Sequence[str],
    config: Path | None,
    as_json: bool,
    apply: bool,
    no_wait: bool,
    partial: bool,
    cancel: bool,
) -> bool:
    """False if something keeps the work from ending."""
    node = show.open_node(config)

    def say(*lines: RenderableType) -> None:
        if not as_json:
            show.console().print(*lines, sep="\n")

    under_way = _under_way(node, disks)
    if cancel:
        report = _cancel(node, under_way, apply)
        say("The import has been cancelled. The disks can be imported on any node." if apply else NOT_APPLIED)
    else:
        found = under_way or _proposal(node, disks, partial)
        group = found if isinstance(found, Group) else found.group
        report = _report_of(found) if isinstance(found, Proposal) else Report(volume_group=group.name)
        if isinstance(found, Proposal):
            say(*_drawing(report))
        if isinstance(found, Proposal) and apply:
            _give(node, found)
        if apply and (order := import_orders.read(group.name)):
            _go_on(node, group, order, no_wait)
        order = import_orders.read(group.name)
        report.trouble = (order and order.trouble) or None
        report.done = not order and (apply or found is group)
        say(show.text(_last_words(report, apply, had_work=bool(under_way) or found is not group)))
    report.applied = apply
    if as_json:
        show.print_json(report)
    return not report.trouble


def _under_way(node: Node, paths: Sequence[str]) -> Group | None:
    """The group that imports these disks. One that has gone is named by the path that it had."""
    labels = {ondisk.label_on(Path(path)) if devices.number_of(path) else path for path in paths}
    for group in node.groups.values():
        order = import_orders.read(group.name)
        if order and not labels.isdisjoint(
            (*(uuid.replace("-", "") for uuid in order.disks), *order.disks.values())
        ):
            return group
    return None


def _proposal(node: Node, paths: Sequence[str], partial: bool) -> Proposal | Group:
    """The group that has the disks, if they are this node's already."""
    label = ownership.known_node_label() or ids.node_label(socket.gethostname())
    named, own = source.devices_named(paths), validate.own_groups(node, label)
    if home := _home_of(own, paths):
        return home
    proposal = validate.propose(node, own, source.group_on(named.values()), label, partial)
    if import_orders.read(proposal.group.name):
        raise Busy(f"other disks are being imported into group {proposal.group.name}")
    return proposal


def _home_of(own: dict[Group, Inventory], paths: Sequence[str]) -> Group | None:
    named = set(map(devices.number_of, paths))
    for group, inventory in own.items():
        disks = inventory.vg.disks.values()
        if inventory.vg.writable and named <= {devices.number_of(disk.path) for disk in disks}:
            return group
    return None


def _report_of(proposal: Proposal) -> Report:
    group, order, merge = proposal.group, proposal.order, proposal.merge
    report = Report(volume_group=group.name, former_node=order.former_node or None)

    def add(action: str, text: str, size: int = 0) -> None:
        report.steps.append(StepRow(action=action, text=text, bytes=size))

    if order.former_node != order.node:
        who = f"node {order.former_node}" if order.former_node else "another node"
        add("wait", f"ask for {roll_call.WAIT_SECONDS:g} seconds whether {who} still uses the disks")
    if merge:
        for lv in merge.to_copy:
            add("copy", f"copy {lv.name} into this node's thin pool {lv.pool}", lv.size_bytes)
        for pool in merge.pools_to_remove:
            add("remove", f"remove this node's thin pool {pool.name}, which is empty, for the imported one")
        for pool in merge.pools_to_drop:
            add("wipe", f"remove and wipe the imported thin pool {pool.name}", pool.size_bytes)
    paths = ", ".join(sorted(order.disks.values()))
    add("add", f"add {paths} to group {group.name}" if merge else f"serve {paths} as group {group.name}")
    report.volumes = [
        volume_lists.entry_of(each.record) for each in proposal.theirs.volumes.values() if each.visible
    ]
    outcome = proposal.outcome()
    for name in group.classes:
        old, new = (overview.class_row(group, each, name) for each in (proposal.ours, outcome))
        before, after = (Figures(total=row.total, available=row.available) for row in (old, new))
        report.classes.append(ClassChange(class_name=name, before=before, after=after, note=new.note))
    return report


def _drawing(report: Report) -> Iterator[RenderableType]:
    if report.volumes:
        yield from (volume_lists.table_of(report.volumes), "")
    yield from plans.drawing(report.steps, report.classes)


def _give(node: Node, proposal: Proposal) -> None:
    group, order = proposal.group, proposal.order
    with submit.alone(group):
        if import_orders.read(group.name):
            raise Busy(f"another command has just begun an import into group {group.name}")
        if not order.into and group in validate.own_groups(node, order.node):
            raise Busy(f"group {group.name} has just been made on this node. Repeat the command")
        take.call_the_roll(LvmWriter(node), proposal.theirs.vg, order)
        group.record.expect(order.into or order.uuid, proposal.makers, "" if order.into else order.node)
        import_orders.write(group.name, replace(order, asked=time.time()))


def _go_on(node: Node, group: Group, order: ImportOrder, no_wait: bool) -> None:
    """Only a merge needs whoever serves the group."""
    if order.trouble or not order.into:
        with import_job.interrupting(group) as now:
            if now and now.into:
                import_orders.write(group.name, replace(now, trouble=""))
            elif now:
                take.take(LvmWriter(node), now, take.disks_of(now))
                import_orders.remove(group.name)
    ownership.wake_driver(group.name)

    def remaining() -> int | None:
        now = import_orders.read(group.name)
        return now.remaining_bytes if now and not now.trouble else None

    if order.into and not no_wait:
        group.cache.require()
        follow.follow(node, [group], remaining)
        if (
            not import_orders.read(group.name)
            and not order.disks.keys() <= group.cache.require().vg.disks.keys()
        ):
            raise WrongState("the import has been given up or cancelled. The driver's log says why")


def _cancel(node: Node, group: Group | None, apply: bool) -> Report:
    if group is None:
        raise InvalidRequest("no import of these disks is under way")
    if apply:
        import_job.cancel(LvmWriter(node), group)
    return Report(volume_group=group.name, done=apply)


def _last_words(report: Report, apply: bool, had_work: bool) -> str:
    if report.done:
        done = f"The disks are in group {report.volume_group}, and their volumes are this node's."
        return done if had_work else f"{done} There is nothing to do."
    if report.trouble:
        return f"The import cannot go on: {report.trouble}. A driver tries again by itself."
    if apply:
        return "The driver does the work. To follow it, repeat this without --no-wait."
    return NOT_APPLIED if report.steps else "The import is under way. To follow it, add --apply."
