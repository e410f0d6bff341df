"""The only code that talks to LVM. It knows nothing of CSI, or of what our tags mean."""

from csi_driver.lvm.model import Disk, LogicalVolume, Part, Pvmove, Scope, VolumeGroup, device_name

__all__ = ["Disk", "LogicalVolume", "Part", "Pvmove", "Scope", "VolumeGroup", "device_name"]
