"""Listing a group's new disks in the host's devices file, as the host's own `vgcreate` would.

The host's LVM may be newer than the driver's, which would drop what it does not understand. So the driver's
writes the entries into a file of its own, and only those lines are put into the host's.
"""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from csi_driver.errors import WrongState
from csi_driver.host import devices, files
from csi_driver.host.programs import run_hot
from csi_driver.lvm import hidden, lock_files, settings
from csi_driver.lvm.runner import explained

_ENTRY = re.compile(rb"^(IDTYPE=\S+ IDNAME=\S+) .*\bPVID=(\S+)(?: (PART=\d+))?.*\n?", re.MULTILINE)
_BY_NAME = b"IDTYPE=devname IDNAME="
_SETTINGS = 'devices{use_devicesfile=1 hints="none" search_for_devnames="none"}'


def add(nodes: Sequence[Path]) -> None:
    """An entry for the same device or the same label is replaced."""
    now = settings.current()
    if not now.lists_devices:
        return
    usable = {devices.number_of(each.path) for each in hidden.accepted()}
    file = now.devices_file.resolve()
    for node in nodes:
        new, is_listed = _entry_for(node), devices.number_of(str(node)) in usable
        with lock_files.exclusive_named(f"D_{now.devices_file.name}"):
            old = file.read_bytes()
            kept = _without(old, new)
            if is_listed and kept == old:  # By another kind of ID.
                continue
            try:
                files.replace_durably(file, kept.rstrip(b"\n") + b"\n" + new[0])
            except OSError as error:
                if not is_listed:
                    raise WrongState(
                        f"{file} does not list {node}, and cannot be written: {error}"
                    ) from error


def _without(text: bytes, new: re.Match[bytes]) -> bytes:
    def what_stays(entry: re.Match[bytes]) -> bytes:
        if entry[2] == new[2] != b".":
            return b""
        if entry.group(1, 3) != new.group(1, 3):
            return entry[0]
        # A name can go to another disk at a boot. LVM looks for the label of an entry that has none.
        is_by_name = entry[1].startswith(_BY_NAME) and entry[2] != b"."
        return entry[0].replace(entry[1], _BY_NAME + b".") if is_by_name else b""

    return _ENTRY.sub(what_stays, text)


def _entry_for(node: Path) -> re.Match[bytes]:
    with tempfile.TemporaryDirectory() as directory, explained("lvmdevices"):
        file = Path(directory, "devices", "system.devices")
        file.parent.mkdir()
        Path(directory, "lvm.conf").write_text(_SETTINGS)
        run_hot(
            "lvm", "lvmdevices", "--nolocking", f"--adddev={node}", environment={"LVM_SYSTEM_DIR": directory}
        )
        if (entry := _ENTRY.search(file.read_bytes())) is None:
            raise WrongState(f"LVM has no ID by which to list {node} in its devices file")
        return entry
