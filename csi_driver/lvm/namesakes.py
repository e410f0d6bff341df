"""Other groups that have the name of one of ours, as when another node's disks are fitted.

LVM's commands take a group by its name, and refuse one that two groups have. So the other's disks are hidden
from the driver's LVM. Each process finds them for itself, when LVM first refuses.
"""

import json
import logging
import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

from csi_driver.errors import WrongState
from csi_driver.host import devices
from csi_driver.host.devices import Identity
from csi_driver.lvm.cache import ondisk

log = logging.getLogger(__name__)

# For `vgs`. A disk can be in two groups after a power cut, and `pvs` then fails.
LISTING = ("--readonly", "--reportformat=json", "-o", "vg_name,vg_uuid,pv_uuid,pv_name")
# A rename shows in a disk's count of writes, but not every disk keeps one.
LIST_AGAIN_SECONDS = 60.0
_REFUSAL = re.compile(r"Multiple VGs found with the same name: skipping (\S+)")


class _Disk(NamedTuple):
    uuid: str
    device: Identity
    writes: int
    # The name of its group, and that group in words.
    name: str
    group: str


# It picks our group's UUID from those of several groups, if it can.
_Chooser = Callable[[Collection[str]], str | None]
# By the group's name.
_claims: dict[str, _Chooser] = {}
_hidden: tuple[_Disk, ...] = ()
_listed_at = 0.0


def claim(name: str, choose: _Chooser) -> None:
    _claims[name] = choose


def disks() -> dict[str, str]:
    """The kernel's name for each disk that is to be hidden, by the UUID in its label."""
    return {disk.uuid: disk.device.name for disk in _hidden if disk.device.is_here}


def others(name: str) -> list[str]:
    """The UUID and the disks of each hidden group of this name, in words."""
    return sorted({disk.group for disk in _hidden if disk.name == name and disk.device.is_here})


def refused_name(stderr: str) -> str:
    """The name, if LVM did nothing because several groups have it."""
    refusal = _REFUSAL.search(stderr)
    return refusal[1] if refusal else ""


def may_have_changed() -> bool:
    """Whether a hidden disk may have been renamed, blanked or given to our group."""
    return bool(_hidden) and (
        time.monotonic() - _listed_at > LIST_AGAIN_SECONDS
        or any(not disk.device.is_here or disk.device.writes() != disk.writes for disk in _hidden)
    )


def sort_out(listing: str, needed: str = "") -> None:
    """`listing` is what `vgs` prints for `LISTING` with no namesake hidden. It raises if it cannot be told
    which of the groups named `needed` is ours."""
    global _hidden, _listed_at
    by_name: defaultdict[str, defaultdict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for row in json.loads(listing)["report"][0]["vg"]:
        if (path := row["pv_name"]).startswith("/"):
            # If a power cut has left a disk in two groups, LVM lists only one of them.
            name, uuid = ondisk.group_on(row["pv_uuid"], path) or (row["vg_name"], row["vg_uuid"])
            if name in {*_claims, needed}:
                by_name[name][uuid][row["pv_uuid"]] = path
    before, undecided = disks(), set()
    hidden: list[_Disk] = []
    for name, groups in ((name, groups) for name, groups in by_name.items() if len(groups) > 1):
        ours = _claims[name](groups) if name in _claims else None
        if ours is None:
            undecided.add(name)
            continue
        for uuid, paths in ((uuid, paths) for uuid, paths in groups.items() if uuid != ours):
            found = ((disk, devices.identity_of(path)) for disk, path in paths.items())
            group = _described(uuid, paths)
            hidden += (_Disk(disk, device, device.writes(), name, group) for disk, device in found if device)
            if not paths.keys() <= before.keys():
                log.warning("ignoring another volume group named %s, %s", name, group)
    _hidden, _listed_at = tuple(hidden), time.monotonic()
    if needed in undecided:
        each = " and ".join(_described(*group) for group in sorted(by_name[needed].items()))
        raise WrongState(
            f"several volume groups are named {needed}, and the driver has no record of having served any: "
            f"{each}. Take the other's disks out, or rename it with `vgrename UUID NAME`. To serve both, "
            "run `headroom import` on the disks of each"
        )


def _described(uuid: str, paths: dict[str, str]) -> str:
    return f"{uuid} on {', '.join(sorted(paths.values()))}"
