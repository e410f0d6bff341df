"""`headroom forget-group`."""

from contextlib import nullcontext, suppress
from pathlib import Path

from csi_driver.cli import show
from csi_driver.cli.upkeep import volume_lists
from csi_driver.cli.upkeep.replace import NOT_APPLIED
from csi_driver.cli.upkeep.volume_lists import VolumeEntry
from csi_driver.diagnostics.overview import Row
from csi_driver.disks.discovery import lost_group
from csi_driver.disks.discovery.lost_group import Loss
from csi_driver.disks.imports import source
from csi_driver.disks.replace import submit
from csi_driver.errors import NotFound, WrongState
from csi_driver.lvm import hidden, usage
from csi_driver.node import Group, import_orders
from csi_driver.node.ownership import NotOurs
from csi_driver.spelling import suggestion
from csi_driver.writer import LvmWriter


class Report(Row):
    volume_group: str
    applied: bool
    done: bool
    # As far as they are known.
    lost: list[VolumeEntry]


def run(config: Path | None, name: str, apply: bool, as_json: bool) -> None:
    node = show.open_node(config)
    if (group := node.groups.get(name)) is None:
        known = list(node.groups)
        raise NotFound(
            f"no class has the group {name[:200]!r}, only {', '.join(known)}{suggestion(name, known)}"
        )
    with submit.alone(group) if apply else nullcontext():
        loss = _checked_loss(group)
        had_work = bool(loss.uuids) or group.record.read_if_sound().has_group or not group.record.is_sound
        if apply and had_work:
            lost_group.give_up(LvmWriter(node), group, loss)
    lost = [*map(volume_lists.entry_of, loss.records), *(VolumeEntry(id=each) for each in loss.others)]
    if as_json:
        show.print_json(Report(volume_group=name, applied=apply, done=apply or not had_work, lost=lost))
        return
    console = show.console()
    if not had_work:
        console.print(f"This node has no group {name} to give up. There is nothing to do.")
        return
    if lost:
        console.print(show.text("These are lost:", "bold red"), volume_lists.table_of(lost), sep="\n")
    else:
        console.print("No volume of it is known. It may have had some, as only LVM's backup tells of them.")
    anew = "The driver makes it anew from blank disks." if group.patterns else "You can make it anew."
    console.print(f"Group {name} has been given up. {anew}" if apply else NOT_APPLIED)


def _checked_loss(group: Group) -> Loss:
    inventory = None
    with suppress(NotOurs):
        inventory = group.cache.read(report=True)
    vg = inventory.vg if inventory else group.cache.stale.inventory.vg if group.cache.stale else None
    loss = lost_group.loss_of(group)
    seen = (
        each.path for each in hidden.disks_seen(group.name, unfiltered=True) if each.group_uuid in loss.uuids
    )
    labelled = (disk.path for disk in source.disks_of(group.record.read_if_sound().disks))
    here = [disk.path for disk in vg.disks.values() if disk.is_here] if vg else [*seen] or [*labelled]
    if here:
        raise WrongState(
            f"group {group.name} is not given up, as its disk {min(here)} is here. For a single disk that is "
            "missing, see `headroom forget`"
        )
    if import_orders.read(group.name):
        raise WrongState(f"an import into group {group.name} is under way. See `headroom import --cancel`")
    if busy := [name for uuid in loss.uuids for name in usage.devices_in_use(uuid)]:
        raise WrongState(f"{', '.join(busy)} is in use. Stop the pods that use the group's volumes first")
    return loss
