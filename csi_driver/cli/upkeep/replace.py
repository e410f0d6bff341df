"""`headroom replace`, `drain`, `forget` and `rejoin`."""

from contextlib import nullcontext

from rich.console import RenderableType

from csi_driver.cli import show
from csi_driver.cli.upkeep import follow, plans
from csi_driver.cli.upkeep.plans import LeftRow, Report
from csi_driver.disks.replace import arguments, progress, submit
from csi_driver.disks.replace.arguments import Request
from csi_driver.disks.replace.disk_names import MISSING, Named
from csi_driver.errors import InvalidRequest, NotFound
from csi_driver.health import device_health
from csi_driver.lvm import advice, stale_metadata
from csi_driver.metadata import Action, Order
from csi_driver.node import Inventory, Node
from csi_driver.volumes.volume_names import claim_of
from csi_driver.writer import LvmWriter

NOT_APPLIED = "Nothing was changed. To do this, add --apply."


def run(request: Request) -> bool:
    """False if something keeps the work from ending."""
    node = show.open_node(request.config)
    for group in node.groups.values():
        group.cache.shows_stale_metadata = request.stale
    reads = {group: group.cache.read() for group in node.groups.values()}
    try:
        disk = arguments.find_disk({group: each for group, each in reads.items() if each}, request)
    except NotFound as error:
        if reasons := [stale.reason for group in reads if (stale := group.cache.stale)]:
            raise NotFound(f"{'. '.join(reasons)}. Apart from that, {error}") from None
        for group in (
            each for each, read in reads.items() if not read and each.record.read_if_sound().has_group
        ):
            lost = f"every disk of group {group.name} is missing, so none can be {request.action.participle}"
            other = "" if request.disk.strip() == MISSING else f"{error}. Besides, "
            raise NotFound(f"{other}{lost}. {advice.for_lost_group(group.name)}") from None
        raise

    def say(*lines: RenderableType) -> None:
        if lines and not request.as_json:
            show.console().print(*lines, sep="\n")

    with submit.alone(disk.group) if request.apply else nullcontext():
        inventory = disk.group.cache.require()
        proposal = None if request.cancel else arguments.propose(node, inventory, disk, request)
        if proposal:
            report = plans.report_of(disk.group, proposal)
            say(*plans.drawing(report.steps, report.classes))
            if later := stale_metadata.missed(inventory.vg):
                say(show.text(advice.before_overruling(inventory.vg, later.disks)))
            if request.apply and arguments.is_taken_as_it_is(inventory, disk, request):
                submit.accept_old_data(LvmWriter(node), disk.group, inventory, proposal)
            elif request.apply:
                submit.give(LvmWriter(node), proposal)
        elif request.cancel:
            report = _cancel(node, inventory, disk, request.apply)
        else:
            report = plans.empty_report(disk.group, Order(disk.uuid, request.action, path=disk.path))
            report.done = True
    report.applied = request.apply
    if proposal and request.apply and not request.no_wait:
        _follow(node, disk, report)
    say(*plans.leftovers(report), show.text(_last_words(disk, request, report, proposal is not None)))
    if request.as_json:
        show.print_json(report)
    return not report.left and not report.trouble


def _cancel(node: Node, inventory: Inventory, disk: Named, apply: bool) -> Report:
    order = inventory.tags.leaving.get(disk.uuid)
    if order is None:
        raise InvalidRequest(f"there is no work on {disk} to cancel")
    if disk.uuid not in inventory.vg.disks:
        raise InvalidRequest(f"{disk} has left the group. Use `headroom forget` to do without a new one")
    if apply:
        submit.cancel(LvmWriter(node), inventory, disk.uuid)
    report = plans.empty_report(disk.group, order)
    report.done = apply
    return report


def _follow(node: Node, disk: Named, report: Report) -> None:
    group = disk.group

    def remaining() -> int | None:
        inventory = group.cache.require()
        status = progress.status_of(group, inventory)
        if status is None or disk.uuid not in inventory.tags.orders:
            report.left = _out_of_step(inventory, disk) if report.action is Action.REJOIN else []
            if report.action is not Action.REJOIN and disk.uuid in inventory.vg.disks:
                report.trouble = "the order has ended, and the disk is still in the group"
            report.done = not report.left and not report.trouble
            return None
        report.left, report.trouble = plans.left_rows(status.plan), inventory.tags.stuck or None
        return status.remaining_bytes if status.working else None

    follow.follow(node, [group], remaining)


def _out_of_step(inventory: Inventory, disk: Named) -> list[LeftRow]:
    return [
        LeftRow(name=volume.id, reason=str(condition), claim=claim_of(volume))
        for volume in inventory.volumes.values()
        if volume.visible and disk.uuid in inventory.vg.disks_under(volume.lv)
        for condition in device_health.of_disks(inventory.vg, volume.lv)
        if condition.reason in ("LegDropped", "DiskRenumbered")
    ]


def _last_words(disk: Named, request: Request, report: Report, had_work: bool) -> str:
    name = disk.path or f"The disk {disk.uuid}"
    if request.cancel:
        stays = f"{name} stays in group {disk.group.name}, as does any new disk."
        return f"The work has been cancelled. {stays}" if request.apply else f"{stays} {NOT_APPLIED}"
    if report.done:
        done = f"{name} has been {report.action.participle}."
        return done if had_work else f"{done} There is nothing to do."
    if not request.apply:
        return NOT_APPLIED
    if report.trouble:
        return f"The work cannot go on: {report.trouble}. A driver tries again by itself."
    if not request.no_wait:
        return "All else has been done."
    if follow.is_served(disk.group):
        return "The driver does the work. To follow it, repeat this without --no-wait."
    return "No driver runs, so the work begins when one starts."
