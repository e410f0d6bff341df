"""Finding the disks that a group has given up, should they be in the node. LVM does not list them."""

from collections.abc import Collection
from concurrent.futures import wait
from functools import partial
from pathlib import Path

from csi_driver.host import devices
from csi_driver.host.devices import Device
from csi_driver.lvm.cache import ondisk
from csi_driver.waiting import in_thread

READ_SECONDS = 5.0


def find(uuids: Collection[str]) -> dict[str, Device]:
    """By UUID. It reads the first sectors of each device that is not a logical volume, nor rests on one."""
    if not uuids:
        return {}
    scan = devices.Scan()
    found = filter(None, (scan.device(number, path) for number, path in _all().items()))
    unused = [each for each in found if each.size_bytes and not each.volume and not each.suspended]
    reads = {device: in_thread(partial(ondisk.label_on, device.node)) for device in unused}
    wait(reads.values(), READ_SECONDS)
    labels = {read.result(): device for device, read in reads.items() if read.done() and not read.exception()}
    return {uuid: labels[key] for uuid in uuids if (key := uuid.replace("-", "")) in labels}


def _all() -> dict[int, str]:
    """Mapped devices come last, so that a multipath device is found rather than one of its paths."""
    nodes = (f"/dev/{entry.name}" for entry in Path("/sys/class/block").iterdir())
    plain = {number: node for node in sorted(nodes) if (number := devices.number_of(node))}
    mapped = devices.matching("/dev/mapper/*")
    return {number: path for number, path in plain.items() if number not in mapped} | mapped
