"""The host's udev, and the rule that keeps it from reading tenants' data. A pod sees it in /run/udev."""

import contextlib
import logging
import os
import re
import time
from importlib import resources
from pathlib import Path

from csi_driver.host import files, kubelet_loops
from csi_driver.host.files import text_of
from csi_driver.waiting import poll

log = logging.getLogger(__name__)

CONTROL = Path("/run/udev/control")
RULE_NAME = "12-headroom.rules"
# The device-mapper names that the rule matches.
OUR_DEVICE = re.compile(
    r"headroom\.(readonly|crypt)-.+|(?P<group>([^-]|--)+)-(?P<volume>(vol|snap|tmp)_[0-9a-f]{24})"
    r"(_(rimage|rmeta)_\w+|_w?corig\w*)?(-real|-cow)?"
)
_DATABASE = Path("/run/udev/data")
# It exists while udev has events to handle.
_QUEUE = Path("/run/udev/queue")
_MAPPER_CONTROL = Path("/sys/class/misc/device-mapper")
_MARK = "E:HEADROOM_RULE=1"
# udev looks for changed rules at most this often.
_RELOAD_SECONDS = 3.0
_SETTLE_SECONDS = 10.0


def is_running() -> bool:
    return CONTROL.exists()


def rule() -> bytes:
    return resources.files(__package__).joinpath(RULE_NAME).read_bytes()


def install_rule(directory: Path) -> None:
    """Write the rule, and have udev apply it to the devices that exist."""
    path = directory / RULE_NAME
    if not path.exists() or path.read_bytes() != rule():
        files.replace(directory.resolve(), RULE_NAME, rule())
        time.sleep(_RELOAD_SECONDS if is_running() else 0)
    # containerd 1.6 gives even a privileged container such a /sys, unless the host's is mounted over it.
    if os.statvfs("/sys").f_flag & os.ST_RDONLY:
        log.warning("/sys is read-only, so the rule applies to each device only from its next change")
        return
    for device in (_MAPPER_CONTROL, *_our_devices(), *kubelet_loops.files()):
        with contextlib.suppress(FileNotFoundError):  # It has gone since, or dm-mod is not loaded yet.
            (device / "uevent").write_text("change")


def devices_without_rule() -> list[str]:
    """The names of the driver's devices that udev has last seen without the rule. If the driver has no
    device, the control device stands for those to come."""
    names: list[str] = []

    def is_settled() -> bool:
        """The rule reads sysfs, so a late event of a device that LVM has removed and made again leaves a
        record with no mark, until udev gets to the next event."""
        was_behind, names[:] = _QUEUE.exists(), _unmarked()
        return not names or not (was_behind or _QUEUE.exists())

    poll(is_settled, _SETTLE_SECONDS, pause=0.1)
    return names


def _unmarked() -> list[str]:
    records = {name: _record("b", device) for device, name in _our_devices().items()}
    # A device that has no name there is one that udev is not done with.
    seen = {name: lines for name, lines in records.items() if f"E:DM_NAME={name}" in lines}
    seen |= {loop.name: lines for loop in kubelet_loops.files() if (lines := _record("b", loop))}
    if not seen and _MAPPER_CONTROL.exists():
        seen = {_MAPPER_CONTROL.name: _record("c", _MAPPER_CONTROL)}
    return sorted(name for name, lines in seen.items() if _MARK not in lines)


def properties_of(device: Path) -> dict[str, str] | None:
    """Those of a block device, by its directory in sysfs. None until udev has handled it."""
    if not (_DATABASE / f"b{text_of(device / 'dev')}").exists():
        return None
    return dict(line[2:].partition("=")[::2] for line in _record("b", device) if line.startswith("E:"))


def _our_devices() -> dict[Path, str]:
    names = {device: text_of(device / "dm/name") for device in Path("/sys/block").glob("dm-*")}
    return {device: name for device, name in names.items() if OUR_DEVICE.fullmatch(name)}


def _record(kind: str, device: Path) -> list[str]:
    number = text_of(device / "dev")
    return text_of(_DATABASE / f"{kind}{number}").splitlines()
