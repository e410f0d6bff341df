"""The stack of device-mapper devices above a logical volume."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from csi_driver.host import mapper
from csi_driver.volumes.attach import attachments
from csi_driver.volumes.state import ids
from csi_driver.volumes.state.inventory import Volume
from csi_driver.volumes.state.records import Record


class Use(Enum):
    # For a filesystem, or for raw block.
    NORMAL = auto()
    RAW_READ_ONLY = auto()


@dataclass(frozen=True)
class Layer:
    name: str
    applies: Callable[[Record, Use], bool]
    # Makes the device of this name above another, or brings it to that one's size.
    ensure: Callable[[mapper.Mapping, str], mapper.Mapping]

    def device_name(self, id_: str) -> str:
        """It ends with the volume's name, by which `attachments` knows its mounts."""
        return f"headroom.{self.name}-{ids.lv_name_of(id_)}"


# From the bottom up.
LAYERS = (Layer("readonly", lambda _, use: use is Use.RAW_READ_ONLY, mapper.ensure_read_only_view),)


def top(volume: Volume, device: mapper.Mapping, use: Use = Use.NORMAL) -> mapper.Mapping:
    """The device to give to a workload, above the logical volume's own."""
    for layer in LAYERS:
        if layer.applies(volume.record, use):
            device = layer.ensure(device, layer.device_name(volume.id))
    return device


def grow(volume: Volume) -> None:
    """Bring the layers that exist to the volume's size."""
    device = None
    for layer in LAYERS:
        if mapper.by_name(name := layer.device_name(volume.id)):
            device = layer.ensure(device or volume.open_device(), name)


def close_unused(id_: str) -> None:
    """Remove layers from the top, as far as nothing is mounted from them."""
    for layer in reversed(LAYERS):
        if mapper.by_name(name := layer.device_name(id_)):
            if any(mount.device and mount.device.name == name for mount in attachments.mounts_of(id_)):
                return
            mapper.remove(name)
