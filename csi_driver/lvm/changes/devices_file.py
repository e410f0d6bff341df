"""Listing a group's new disks in the host's devices file, as the host's own `vgcreate` would.

The host's LVM may be newer than the driver's, which would drop what it does not understand. So the driver's
writes the entries into a file of its own, and only those lines are put into the host's.
"""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from csi_driver.errors import WrongState
from csi_driver.host import files
from csi_driver.host.programs import run_hot
from csi_driver.lvm import lock_files, settings
from csi_driver.lvm.runner import explained

_ENTRY = re.compile(rb"^(IDTYPE=\S+ IDNAME=\S+) .*\bPVID=(\S+)(?: (PART=\d+))?.*\n?", re.MULTILINE)
_SETTINGS = 'devices{use_devicesfile=1 hints="none" search_for_devnames="none"}'


def add(nodes: Sequence[Path]) -> None:
    """An entry for the same device or the same label is replaced."""
    now = settings.current()
    if not now.lists_devices:
        return
    new = _entries_for(nodes)
    labels, ids = {each[2] for each in new} - {b"."}, {each.group(1, 3) for each in new}
    file = now.devices_file.resolve()
    with lock_files.exclusive_named(f"D_{now.devices_file.name}"):
        old = file.read_bytes()
        kept = _ENTRY.sub(lambda it: b"" if it[2] in labels or it.group(1, 3) in ids else it[0], old)
        try:
            files.replace_durably(file, kept.rstrip(b"\n") + b"\n" + b"".join(each[0] for each in new))
        except OSError as error:
            raise WrongState(
                f"LVM uses only the disks in {file}, which cannot be written: {error}"
            ) from error


def _entries_for(nodes: Sequence[Path]) -> list[re.Match[bytes]]:
    with tempfile.TemporaryDirectory() as directory, explained("lvmdevices"):
        file = Path(directory, "devices", "system.devices")
        file.parent.mkdir()
        Path(directory, "lvm.conf").write_text(_SETTINGS)
        for node in nodes:
            environment = {"LVM_SYSTEM_DIR": directory}
            run_hot("lvm", "lvmdevices", "--nolocking", f"--adddev={node}", environment=environment)
        return list(_ENTRY.finditer(file.read_bytes()))
