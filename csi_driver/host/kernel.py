"""What this kernel can do, now or once it has loaded a module, and the memory that it allows this process."""

import contextlib
from pathlib import Path

from csi_driver.errors import HeadroomError
from csi_driver.host import mapper
from csi_driver.host.programs import run_hot

# The name under which each module shows, loaded or built in.
_TARGETS = {
    "dm-mod": "linear",
    "dm-raid": "raid",
    "dm-thin-pool": "thin-pool",
    "dm-snapshot": "snapshot",
    "dm-mirror": "mirror",
    "dm-crypt": "crypt",
}
_PERSONALITIES = {"raid1": "[raid1]", "raid10": "[raid10]", "raid456": "[raid5]"}
CGROUP_ROOT = Path("/sys/fs/cgroup")


def has(module: str) -> bool:
    """For device-mapper's modules, RAID's, and filesystems."""
    return _is_loaded(module) or _can_load(module)


def _is_loaded(module: str) -> bool:
    try:
        if module in _TARGETS:
            return _TARGETS[module] in mapper.targets()
        if module in _PERSONALITIES:
            return _PERSONALITIES[module] in Path("/proc/mdstat").read_text().split()
        return module in Path("/proc/filesystems").read_text().split()
    except OSError:
        return False


def _can_load(module: str) -> bool:
    try:
        run_hot("modprobe", "--dry-run", "--quiet", module)
    except HeadroomError:
        return False
    return True


def memory_limit() -> int | None:
    """The lowest of those above this process, in bytes."""
    own = Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip()
    limits = []
    for cgroup in (Path(own), *Path(own).parents):
        with contextlib.suppress(OSError, ValueError):  # It has none, or says `max`.
            limits.append(int((CGROUP_ROOT / cgroup / "memory.max").read_text()))
    return min(limits, default=None)


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
