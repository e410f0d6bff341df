"""Keeping the host's LVM from reading a raw volume through the kubelet's loop device.

The udev rule stops what the host does by itself. But a command such as `vgs` reads every loop device that has
a size, and would find a tenant's groups, or wait while the volume is suspended.
"""

import time
from functools import partial
from pathlib import Path

from csi_driver.engine import Periodic
from csi_driver.host import kubelet_loops, mapper, udev
from csi_driver.node import Node

_FIRST_PAUSE_SECONDS = 0.02
_PATIENCE_SECONDS = 120.0


def empty_all() -> None:
    ours = {number for name, number in mapper.numbers().items() if udev.OUR_DEVICE.fullmatch(name)}
    for loop in kubelet_loops.files():
        if not kubelet_loops.is_empty(loop):
            kubelet_loops.empty(loop, ours)


def expect(node: Node, target: Path) -> None:
    """The kubelet publishes at `volumeDevices/publish/VOLUME/POD`. Once the call has returned, it makes a
    loop device of `volumeDevices/VOLUME/dev/POD`."""
    if target.match("volumeDevices/publish/*/*"):
        ending = (target.parent.name, "dev", target.name)
        Periodic("empty the kubelet's loop devices", partial(_look, ending, time.monotonic())).start(node)


def _look(ending: tuple[str, ...], since: float) -> float | None:
    empty_all()
    made = (loop for loop, each in kubelet_loops.files().items() if each.parts[-3:] == ending)
    waited = time.monotonic() - since
    if any(map(kubelet_loops.is_empty, made)) or waited > _PATIENCE_SECONDS:
        return None
    return max(_FIRST_PAUSE_SECONDS, waited / 4)
