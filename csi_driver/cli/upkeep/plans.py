"""A proposal as people and programs read it."""

from collections.abc import Iterator
from dataclasses import replace

import msgspec
from rich.console import RenderableType

from csi_driver.cli import show
from csi_driver.diagnostics import overview
from csi_driver.diagnostics.overview import Row
from csi_driver.disks.replace.planner import Plan
from csi_driver.disks.replace.step import name_of
from csi_driver.disks.replace.validate import Proposal
from csi_driver.metadata import Action, Order
from csi_driver.node import Group, Inventory
from csi_driver.volumes import volume_names


class StepRow(Row):
    # `add`, `rejoin`, `wait`, `remove`, `rebuild`, `vacate`, `give-up`, `tag`, `move`, `wipe` or `take-out`.
    action: str
    text: str
    # Headroom's by its ID, and any other by its name.
    volume: str | None = None
    bytes: int = 0


class Figures(Row):
    total: int
    available: int


class ClassChange(Row):
    class_name: str = msgspec.field(name="class")
    before: Figures
    after: Figures
    note: str | None


class LeftRow(Row):
    name: str
    reason: str
    # As NAMESPACE/NAME. For a snapshot it is its source's.
    claim: str | None = None


class Report(Row):
    action: Action
    volume_group: str
    # Its UUID, and its path if that is known.
    disk: str
    path: str | None
    applied: bool = False
    done: bool = False
    steps: list[StepRow] = msgspec.field(default_factory=list)
    classes: list[ClassChange] = msgspec.field(default_factory=list)
    left: list[LeftRow] = msgspec.field(default_factory=list)
    # Why the work does not go on.
    trouble: str | None = None


def empty_report(group: Group, order: Order) -> Report:
    return Report(action=order.action, volume_group=group.name, disk=order.disk, path=order.path or None)


def left_rows(plan: Plan) -> list[LeftRow]:
    return [LeftRow(name=each.name, reason=each.reason, claim=each.claim) for each in plan.left]


def report_of(group: Group, proposal: Proposal) -> Report:
    report = empty_report(group, proposal.order)
    if new := proposal.newcomer:
        report.steps.append(StepRow(action="add", text=f"add {new.match.device.path} to group {group.name}"))
    for step in (each for each in proposal.plan.steps if each.action):
        for words, lv in step.lines(proposal.ordered):
            volume, size = name_of(proposal.ordered, lv) if lv else None, step.bytes_left(proposal.ordered)
            report.steps.append(StepRow(action=step.action, text=words, volume=volume, bytes=size))
    vg = proposal.plan.after
    if proposal.order.action is Action.REJOIN:
        vg = replace(vg, disks=vg.disks | {report.disk: replace(vg.disks[report.disk], missing=False)})
    for name in group.classes:
        old, new_row = (overview.class_row(group, each, name) for each in (proposal.before, Inventory(vg)))
        before, after = (Figures(total=row.total, available=row.available) for row in (old, new_row))
        report.classes.append(ClassChange(class_name=name, before=before, after=after, note=new_row.note))
    report.left = left_rows(proposal.plan)
    return report


def drawing(steps: list[StepRow], classes: list[ClassChange]) -> Iterator[RenderableType]:
    table = show.table("", "", right=[0])
    for step in steps:
        style = "bold red" if step.action == "remove" else ""
        table.add_row(show.size(step.bytes) if step.bytes else "", show.text(step.text, style))
    yield from (table, "")
    headings = ("TOTAL", "AFTER", "AVAILABLE", "AFTER")
    table = show.table("CLASS", *headings, right=headings)
    for each in classes:
        sizes = (each.before.total, each.after.total, each.before.available, each.after.available)
        table.add_row(each.class_name, *map(show.size, sizes))
    yield table
    yield from (show.text(f"{it.class_name}, after: {it.note}", "yellow") for it in classes if it.note)


def leftovers(report: Report) -> Iterator[RenderableType]:
    if report.left:
        yield "\nThese keep the work from ending:"
    for each in report.left:
        yield show.text(f"  {volume_names.titled(each.name, each.claim)}: {each.reason}", "yellow")
