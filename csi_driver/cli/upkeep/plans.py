"""A proposal as people and programs read it."""

from collections.abc import Iterator
from dataclasses import replace

import msgspec
from rich.console import RenderableType

from csi_driver.capacity.extents import Leg
from csi_driver.cli import show
from csi_driver.diagnostics import overview
from csi_driver.diagnostics.overview import Row
from csi_driver.disks.replace import progress, steps
from csi_driver.disks.replace.validate import Proposal
from csi_driver.lvm.model import LogicalVolume
from csi_driver.metadata.orders import Action, Order
from csi_driver.node.group import Group
from csi_driver.node.inventory import Inventory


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


def left_rows(plan: steps.Plan) -> list[LeftRow]:
    return [LeftRow(name=each.name, reason=each.reason) for each in plan.left]


def report_of(group: Group, proposal: Proposal) -> Report:
    report = empty_report(group, proposal.order)
    if new := proposal.newcomer:
        report.steps.append(StepRow(action="add", text=f"add {new.match.device.path} to group {group.name}"))
    for step in proposal.plan.steps:
        for action, words, lv in _described(proposal.ordered, step):
            size = progress.bytes_of(proposal.ordered, step)
            volume = _name(proposal.ordered, lv) if lv else None
            report.steps.append(StepRow(action=action, text=words, volume=volume, bytes=size))
    vg = proposal.plan.after
    if proposal.order.action is Action.REJOIN:
        vg = replace(vg, disks=vg.disks | {report.disk: replace(vg.disks[report.disk], missing=False)})
    for name in group.classes:
        old, new_row = (overview.class_row(group, each, name) for each in (proposal.before, Inventory(vg)))
        before, after = (Figures(total=row.total, available=row.available) for row in (old, new_row))
        report.classes.append(ClassChange(class_name=name, before=before, after=after, note=new_row.note))
    report.left = left_rows(proposal.plan)
    return report


def _name(inventory: Inventory, lv: LogicalVolume) -> str:
    return next((id_ for id_, volume in inventory.volumes.items() if volume.lv.name == lv.name), lv.name)


def _described(inventory: Inventory, step: steps.Step) -> Iterator[tuple[str, str, LogicalVolume | None]]:
    vg = inventory.vg

    def disks(runs: Leg) -> str:
        return " and ".join(sorted({vg.disks[run.disk].name for run in runs}))

    def title(lv: LogicalVolume, part: str = "") -> str:
        name, foreign = _name(inventory, lv), {each.name: each for each in inventory.foreign()}
        if lv.is_thin_pool:
            guests = ", ".join(each.name for each in foreign.values() if each.pool == lv.name)
            whose = f"the {'metadata' if part.endswith('meta') else 'data'} of " * bool(part)
            return f"{whose}thin pool {name}" + f" (with the foreign {guests})" * bool(guests)
        if lv.name in foreign:
            return f"the foreign volume {name}"
        record = inventory.volumes[name].record
        return name + f" ({record.namespace}/{record.claim})" * bool(record.claim)

    match step:
        case steps.Rejoin(order):
            yield "rejoin", f"take {order.path} back, and bring its legs up to date", None
        case steps.AwaitSync(part):
            yield "wait", f"wait for the rebuild of {part}", None
        case steps.AwaitRemoval(lv):
            yield "wait", f"wait until {title(lv)} has been wiped", lv
        case steps.Discard(lv, dependents, lost):
            for each in (*dependents, lv):
                yield (
                    "remove",
                    f"REMOVE {title(each)}, which {'has no copy left' if lost else 'was deleted'}",
                    each,
                )
        case steps.Rebuild(lv, part, _, target):
            yield "rebuild", f"rebuild a leg of {title(lv, part.name)} on {disks(target)}", lv
        case steps.DropMissingLegs():
            yield "vacate", "give up the legs that are still on missing disks", None
        case steps.RemoveMissingDisks(gone):
            yield "give-up", f"give up {vg.describe(gone)}, which cannot be wiped", None
        case steps.TagDisk(disk, tags):
            yield "tag", f"tag {vg.disks[disk].name} with {', '.join(sorted(tags))}", None
        case steps.Move(lv, part, _, _, target):
            what = "a leg of " * (len(part.legs) > 1) + (title(lv, part.name) if lv else part.name)
            yield "move", f"move {what} to {disks(target)}", lv
        case steps.WipeDisk(disk):
            yield "wipe", f"wipe where {vg.disks[disk].name} held volumes", None
        case steps.RemoveDisk(order):
            yield "take-out", f"take {order.path} out of group {vg.name}", None


def drawing(report: Report) -> Iterator[RenderableType]:
    table = show.table("", "")
    table.columns[0].justify = "right"
    for step in report.steps:
        table.add_row(
            show.size(step.bytes) if step.bytes else "",
            show.text(step.text, "bold red" * (step.action == "remove")),
        )
    yield from (table, "")
    headings = ("TOTAL", "AFTER", "AVAILABLE", "AFTER")
    table = show.table("CLASS", *headings, right=headings)
    for each in report.classes:
        sizes = (each.before.total, each.after.total, each.before.available, each.after.available)
        table.add_row(each.class_name, *map(show.size, sizes))
    yield table
    yield from (
        show.text(f"{each.class_name}, after: {each.note}", "yellow") for each in report.classes if each.note
    )


def leftovers(report: Report) -> Iterator[RenderableType]:
    if report.left:
        yield "\nThese keep the work from ending:"
    yield from (show.text(f"  {each.name}: {each.reason}", "yellow") for each in report.left)
