"""A node as users have it, in the lab: udev, the distribution's lvm.conf, and active volumes."""

import os
import re
from pathlib import Path

from csi_driver.lvm import nodes, settings
from tests.bench.loops import LoopGroup
from tests.lab.setting import UDEV

_CONFIGURATION = Path("/etc/lvm/lvm.conf")
_LAB_TUNING = re.compile(r"^(use_aio=0|reserved_memory=0 reserved_stack=0)\n", re.MULTILINE)


def use_shipped_settings():
    assert UDEV, "this needs HEADROOM_LAB_PROFILE=udev"
    os.environ["LVM_SUPPRESS_FD_WARNINGS"] = "1"
    _CONFIGURATION.write_text(_LAB_TUNING.sub("", _CONFIGURATION.read_text()))


def alone(group, home):
    """The group under settings that hide all other disks, so that no contender reads another's metadata."""
    accepted = "".join(f'"a|^{disk.path}$|", ' for disk in group.disks)
    filtered = f'global_filter=[{accepted}"r|.*|"]'
    (home / "etc").mkdir(parents=True)
    text = re.sub(r"^global_filter=.*", filtered, _CONFIGURATION.read_text(), flags=re.MULTILINE)
    # The hints file is shared, and would be made anew for each filter.
    (home / "etc/lvm.conf").write_text(text.replace("devices {\n", 'devices {\nhints="none"\n', 1))
    return LoopGroup(group.name, home)


def as_headroom_runs_it(group):
    """The environment of an lvm that has the driver's own settings on top of this group's."""
    os.environ["LVM_SYSTEM_DIR"] = group.environment["LVM_SYSTEM_DIR"]
    try:
        ours = settings.current().environment
    finally:
        del os.environ["LVM_SYSTEM_DIR"]
    nodes.prepare()
    return {key: value for key, value in {**group.environment, **ours}.items() if value is not None}
