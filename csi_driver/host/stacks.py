"""Which device-mapper devices rest on which. No disk is read."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from csi_driver.host import files, mapper
from csi_driver.host.mapper import Mapping
from csi_driver.host.programs import run_hot

# The UUID of a logical volume's device begins with `LVM-` and the 32 characters of its group's.
_GROUP = slice(36)


def upwards(*names: str) -> list[Mapping]:
    """Those of these devices that exist, and all that rest on them."""
    return _walk(names, lambda device: _linked(device, "holders"))


def downwards(*names: str) -> list[Mapping]:
    """Those of these devices that exist, each after all of its own volume group that it rests on."""

    def below(device: Mapping) -> Iterable[Mapping]:
        return (each for each in _linked(device, "slaves") if each.uuid[_GROUP] == device.uuid[_GROUP])

    return _walk(names, below)


def has_new_table(device: Mapping) -> bool:
    """Whether one has been loaded, which takes effect when the device is resumed."""
    columns = ("--columns", "--noheadings", "--options=tables_loaded")
    return "Inactive" in run_hot("dmsetup", "info", *columns, device.name)


def _walk(names: Iterable[str], following: Callable[[Mapping], Iterable[Mapping]]) -> list[Mapping]:
    found: dict[int, Mapping] = {}

    def visit(devices: Iterable[Mapping]) -> None:
        for device in devices:
            if device.number not in found:
                visit(following(device))
                found[device.number] = device

    visit(filter(None, map(mapper.by_name, names)))
    return list(found.values())


def _linked(device: Mapping, direction: str) -> list[Mapping]:
    numbers = []
    with suppress(OSError):  # It has gone.
        for entry in Path("/sys/block", device.path.name, direction).iterdir():
            with suppress(OSError):
                numbers.append(files.number_in(files.attribute(f"{entry}/dev")))
    return list(filter(None, map(mapper.by_number, numbers)))
