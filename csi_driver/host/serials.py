"""The serial numbers of the drives under a block device, as far as the kernel knows them."""

import contextlib
from pathlib import Path

from csi_driver.host import devices, files

# Where each kind of drive tells it, and the bytes that come first: NVMe, virtio, and SCSI or SATA.
_SOURCES = (("device/serial", 0), ("serial", 0), ("device/vpd_pg80", 4))


def of_device(path: str) -> list[str]:
    number = devices.number_of(path)
    return [] if number is None else under(files.sysfs_entry(number))


def under(entry: Path) -> list[str]:
    """From a device's directory in sysfs, through partitions, encryption, multipath and MD."""
    entry = entry.resolve()
    if (entry / "partition").exists():
        return under(entry.parent)
    for name, skip in _SOURCES:
        with contextlib.suppress(OSError):
            serial = (entry / name).read_bytes()[skip:].decode(errors="replace").strip("\0 \n")
            # The second is how the kernel prints a string that was never set.
            if serial not in ("", "(null)"):
                return [serial]
    return sorted({serial for lower in entry.glob("slaves/*") for serial in under(lower)})
