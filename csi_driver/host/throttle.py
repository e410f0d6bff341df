"""Ceilings on a device's I/O, in `io.max` of one cgroup v2. The kernel drops a rule with its device."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from csi_driver.errors import WrongState
from csi_driver.host import mapper, options
from csi_driver.host.kernel import CGROUP_ROOT
from csi_driver.host.mapper import Mapping

OFF = "off"
# Linux 6.1 refuses a ceiling of one.
MIN_IOPS = 2

# The kubelet's parent of all pods: under systemd, without it, and in kind.
_OF_PODS = ("kubepods.slice", "kubepods", "kubelet.slice/kubelet-kubepods.slice")


class Ceilings(NamedTuple):
    """Bytes and operations a second, under the kernel's names and in its order. Zero for none."""

    rbps: int = 0
    wbps: int = 0
    riops: int = 0
    wiops: int = 0

    def enforceable(self) -> "Ceilings":
        """The nearest that every kernel takes."""
        return Ceilings(*(each and max(each, MIN_IOPS) for each in self))


NONE = Ceilings()

_lock = threading.Lock()
# By a device's UUID: how many callers have lifted its ceilings, and what they are to be afterwards.
_lifters: Counter[str] = Counter()
_afterwards: dict[str, Ceilings] = {}


def is_off() -> bool:
    return options.current().io_cgroup == OFF


def obstacle() -> str | None:
    """Why no ceiling can be enforced on this node."""
    try:
        _file()
    except WrongState as error:
        return str(error)
    return None


def of(device: Mapping) -> Ceilings:
    """Those that it has, or is to have again."""
    with _lock:
        return _afterwards.get(device.uuid) or _read(device)


def put(device: Mapping, ceilings: Ceilings) -> None:
    with _lock:
        if device.uuid in _afterwards:
            _afterwards[device.uuid] = ceilings
        else:
            _write(device, ceilings)


@contextmanager
def lifted(*devices: Mapping | None) -> Iterator[None]:
    """For a step of the driver's that reads or writes these devices, or waits for what their users have
    written. Under a ceiling that can take hours, and others wait for it. It may be nested."""
    with ExitStack() as stack:
        with _lock:
            rules = _rules()
            held = [each for each in devices if each and (each.uuid in _lifters or _key(each) in rules)]
        for device in held:
            stack.enter_context(_lifted(device))
        yield


@contextmanager
def _lifted(device: Mapping) -> Iterator[None]:
    with _lock:
        if not _lifters[device.uuid]:
            before = _read(device)
            with suppress(FileNotFoundError):  # The device has gone.
                _write(device, NONE)
            _afterwards[device.uuid] = before
        _lifters[device.uuid] += 1
    try:
        yield
    finally:
        with _lock, suppress(OSError, WrongState):  # The cgroup has gone.
            _lifters[device.uuid] -= 1
            if not _lifters[device.uuid]:
                del _lifters[device.uuid]
                _write(device, _afterwards.pop(device.uuid))


def _key(device: Mapping) -> str:
    return f"{os.major(device.number)}:{os.minor(device.number)}"


def _rules() -> dict[str, list[str]]:
    try:
        return {key: settings for key, *settings in map(str.split, _file().read_text().splitlines())}
    except (OSError, WrongState):
        return {}


def _read(device: Mapping) -> Ceilings:
    settings = _rules().get(_key(device), [])
    return Ceilings(*(int(each.partition("=")[2].replace("max", "0")) for each in settings))


def _write(device: Mapping, ceilings: Ceilings) -> None:
    if ceilings == _read(device):
        return
    settings = (f"{name}={value or 'max'}" for name, value in ceilings._asdict().items())
    # While it is open, its number cannot go to another volume.
    with device.path.open("rb", buffering=0):
        if (now := mapper.by_number(device.number)) and now.uuid == device.uuid:
            _file().write_text(" ".join((_key(device), *settings)))


def _file() -> Path:
    cgroup = options.current().io_cgroup
    if cgroup == OFF:
        raise WrongState(f"--io-cgroup is {OFF}")
    if not (CGROUP_ROOT / "cgroup.controllers").exists():
        raise WrongState(f"{CGROUP_ROOT} is not a cgroup v2 hierarchy")
    names = [cgroup.removeprefix(str(CGROUP_ROOT)).lstrip("/")] if cgroup else _OF_PODS
    directory = next((CGROUP_ROOT / name for name in names if (CGROUP_ROOT / name).is_dir()), None)
    if directory is None:
        raise WrongState(f"{CGROUP_ROOT} has no cgroup {' or '.join(map(repr, names))}")
    file = directory / "io.max"
    if not file.exists():
        raise WrongState(f"{directory} has no io.max: its parent must have `io` in cgroup.subtree_control")
    if not os.access(file, os.W_OK):
        raise WrongState(f"{file} is read-only")
    return file
