"""Which backend a class or a logical volume has."""

from csi_driver import config
from csi_driver.classes.backend import Backend
from csi_driver.classes.thick import Thick
from csi_driver.classes.thin.backend import Thin
from csi_driver.lvm import LogicalVolume

_THICK, _THIN = Thick(), Thin()


def backend_of(settings: config.StorageClass) -> Backend:
    return _THIN if isinstance(settings.layout, config.Thin) else _THICK


def backend_under(lv: LogicalVolume) -> Backend:
    """By what it is, since its class may be gone from the configuration."""
    return _THIN if lv.is_thin or lv.is_thin_pool else _THICK
