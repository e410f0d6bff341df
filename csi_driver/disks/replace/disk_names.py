"""The ways in which an operator can name a disk, and finding those that a group has given up."""

from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import wait
from functools import partial
from pathlib import Path
from typing import NamedTuple

from csi_driver.disks.replace import validate
from csi_driver.errors import InvalidRequest, NotFound
from csi_driver.host import devices, serials
from csi_driver.host.devices import Device
from csi_driver.lvm.cache import ondisk
from csi_driver.metadata import Action, orders
from csi_driver.node import Group, Inventory
from csi_driver.waiting import in_thread

MISSING = "missing"
MAX_NAME_CHARS = 4096
READ_SECONDS = 5.0


class Named(NamedTuple):
    group: Group
    uuid: str
    path: str
    serials: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.uuid} ({', '.join(filter(None, (self.path, f'group {self.group.name}')))})"

    def goes_by(self, name: str) -> bool:
        number = devices.number_of(name) if name.startswith("/") else None
        if number is not None and self.path and number == devices.number_of(self.path):
            return True
        return name in (self.path, *self.serials) or name.replace("-", "") == self.uuid.replace("-", "")


def members(group: Group, inventory: Inventory) -> Iterator[Named]:
    for disk in inventory.vg.disks.values():
        if disk.is_here:
            yield Named(group, disk.uuid, disk.path, tuple(serials.of_device(disk.path)))
        else:
            order = inventory.tags.orders.get(disk.uuid)
            path = disk.last_path or (order.path if order else group.record.path_of(disk.uuid))
            yield Named(group, disk.uuid, path, tuple(group.record.serials_of(disk.uuid)))


def tidied(given: str) -> str:
    name = given.strip()
    if not name or len(name) > MAX_NAME_CHARS or not name.isprintable():
        raise InvalidRequest(f"{given[:80]!r} is not a disk's path, serial number or UUID")
    return name


def find(given: str, inventories: Mapping[Group, Inventory], other_than: str = "") -> Named:
    """A disk that has left is found only if no present one matches. `other_than` is the UUID of the new disk,
    which may have the old one's path."""
    name = tidied(given)
    ranks: list[list[Named]] = [[], [], [], []]
    for group, inventory in inventories.items():
        for rank, candidates in zip(ranks, _candidates(group, inventory, name == MISSING), strict=True):
            others = (each for each in candidates if each.uuid != other_than)
            rank += [each for each in others if name == MISSING or each.goes_by(name)]
    found = next(filter(None, ranks), [])
    if len(found) > 1:
        raise InvalidRequest(f"{name!r} could be any of {', '.join(map(str, found))}. Give its UUID")
    if not found:
        groups = ", ".join(group.name for group in inventories) or "any group here"
        what = "no disk is missing" if name == MISSING else f"{name!r} is no disk of {groups}"
        raise NotFound(f"{what}. See `headroom disks`")
    return found[0]


def _candidates(group: Group, inventory: Inventory, missing: bool) -> list[list[Named]]:
    """Those in the group; those whose order still runs; those that were forgotten; and the last that left."""
    vg, tags = inventory.vg, inventory.tags
    inside = [each for each in members(group, inventory) if not (missing and vg.disks[each.uuid].is_here)]
    leaving = [
        Named(group, each.disk, each.path) for each in tags.leaving.values() if each.disk not in vg.disks
    ]
    former = [each for each in tags.former.values() if each.disk not in vg.disks]
    forgotten = [Named(group, each.disk, each.path) for each in former if each.action is Action.FORGET]
    if missing and not forgotten and validate.has_vacant_legs(inventory):
        forgotten = [Named(group, orders.UNKNOWN_DISK, "")]
    if missing:
        former = [each for each in former if not each.wiped][-1:]
    latest = {each.path: Named(group, each.disk, each.path) for each in former}
    earlier = (Named(group, each.disk, "") for each in former if latest[each.path].uuid != each.disk)
    return [inside, leaving, forgotten, [*latest.values(), *earlier]]


def find_former(uuids: Collection[str]) -> dict[str, Device]:
    """By UUID. It reads the first sectors of each device that is not a logical volume, nor rests on one."""
    if not uuids:
        return {}
    scan = devices.Scan()
    found = filter(None, (scan.device(number, path) for number, path in _all_devices().items()))
    unused = [each for each in found if each.size_bytes and not each.volume and not each.suspended]
    reads = {device: in_thread(partial(ondisk.label_on, device.node)) for device in unused}
    wait(reads.values(), READ_SECONDS)
    labels = {read.result(): device for device, read in reads.items() if read.done() and not read.exception()}
    return {uuid: labels[key] for uuid in uuids if (key := uuid.replace("-", "")) in labels}


def _all_devices() -> dict[int, str]:
    """Mapped devices come last, so that a multipath device is found rather than one of its paths."""
    nodes = (f"/dev/{entry.name}" for entry in Path("/sys/class/block").iterdir())
    plain = {number: node for node in sorted(nodes) if (number := devices.number_of(node))}
    mapped = devices.matching("/dev/mapper/*")
    return {number: path for number, path in plain.items() if number not in mapped} | mapped
