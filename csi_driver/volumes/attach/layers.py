"""The stack of device-mapper devices above a logical volume."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from csi_driver.engine import Writer
from csi_driver.errors import ProgramFailed, WrongState
from csi_driver.host import luks, mapper
from csi_driver.metadata import Record, ids
from csi_driver.node.inventory import CRYPT_LAYER, Volume
from csi_driver.volumes.attach import attachments


class Use(Enum):
    # For a filesystem, or for raw block.
    NORMAL = auto()
    RAW_READ_ONLY = auto()


@dataclass(frozen=True)
class Layer:
    name: str
    applies: Callable[[Record, Use], bool]
    # Makes the device of this name above another, or brings it to its size.
    ensure: Callable[[Volume, mapper.Mapping, str], mapper.Mapping]
    close: Callable[[str], None] = mapper.remove

    def device_name(self, id_: str) -> str:
        return ids.layer_name(self.name, id_)


# Only `encryption` makes this one, since that takes the passphrase.
CRYPT = Layer(
    CRYPT_LAYER,
    lambda record, _: record.is_encrypted,
    lambda volume, _, name: luks.sized(name, volume.size_bytes),
    luks.close,
)
_READ_ONLY = Layer(
    "readonly",
    lambda _, use: use is Use.RAW_READ_ONLY,
    lambda _, device, name: mapper.ensure_read_only_view(device, name),
)
# From the bottom up.
LAYERS = (CRYPT, _READ_ONLY)


def top(volume: Volume, device: mapper.Mapping, use: Use = Use.NORMAL) -> mapper.Mapping:
    """The device to give to a workload, above the logical volume's own."""
    for layer in LAYERS:
        if layer.applies(volume.record, use):
            device = layer.ensure(volume, device, layer.device_name(volume.id))
    return device


def grow(writer: Writer, volume: Volume) -> None:
    """Bring the layers that exist to the volume's size."""
    device = None
    for layer in LAYERS:
        if mapper.by_name(name := layer.device_name(volume.id)):
            device = layer.ensure(volume, device or writer.open_device(volume), name)


def close_unused(id_: str) -> None:
    """Remove layers from the top, as far as nothing is mounted from them."""
    luks.close_draft(CRYPT.device_name(id_))
    for layer in reversed(LAYERS):
        # sysfs does not show one that a crash has left with no table.
        if mapper.number_of(name := layer.device_name(id_)):
            if any(mount.device and mount.device.name == name for mount in attachments.mounts_of(id_)):
                return
            try:
                layer.close(name)
            except ProgramFailed as error:
                if mapper.open_count(name):
                    raise WrongState(f"{id_} is in use: its device {name} is open") from error
                raise
