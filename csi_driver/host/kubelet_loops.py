"""The loop device by which the kubelet holds each raw volume open. Nothing is meant to read it."""

import contextlib
import fcntl
import struct
from pathlib import Path

from csi_driver.host.files import text_of

# 12-headroom.rules looks for this too.
_IN_PATH = "/plugins/kubernetes.io/csi/volumeDevices/"
# Less than a sector. Zero would mean no limit.
_NO_SECTORS = 1
# From linux/loop.h.
_SET_STATUS, _GET_STATUS = 0x4C04, 0x4C05
_STATUS = struct.Struct("=16sQ8sQ192s")


def files() -> dict[Path, Path]:
    """Those of every driver's volumes: the file of each, by its directory in sysfs."""
    found = {loop: text_of(loop / "loop/backing_file") for loop in Path("/sys/block").glob("loop*")}
    return {loop: Path(file) for loop, file in found.items() if _IN_PATH in file}


def is_empty(loop: Path) -> bool:
    return text_of(loop / "size") == "0"


def empty(loop: Path, devices: set[int]) -> None:
    """If it is on one of these devices, take its size away. It still holds the device open."""
    # It may have gone. While it is open, it cannot be given another file.
    with contextlib.suppress(OSError), Path("/dev", loop.name).open("rb", buffering=0) as node:
        file, device, offset, _, rest = _STATUS.unpack(fcntl.ioctl(node, _GET_STATUS, bytes(_STATUS.size)))
        if device in devices and _IN_PATH in text_of(loop / "loop/backing_file"):
            fcntl.ioctl(node, _SET_STATUS, _STATUS.pack(file, device, offset, _NO_SECTORS, rest))
