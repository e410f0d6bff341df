"""Asking LVM about disks and groups that the host's settings keep from it."""

import functools
import json
from typing import NamedTuple

from csi_driver.lvm import settings
from csi_driver.lvm.runner import lvm

_NO_FILTERS = 'devices{filter=["a|.*|"] global_filter=["a|.*|"] hints="none"}'


class Sighting(NamedTuple):
    uuid: str
    path: str
    # The group's.
    system_id: str
    exported: bool


def disks_seen(group: str, unfiltered: bool = False) -> list[Sighting]:
    """The group's disks that LVM finds, whichever host owns it. `unfiltered` sets the devices file and the
    filters aside."""
    fields = "pv_uuid,pv_name,vg_name,vg_systemid,pv_attr"
    options = ("--foreign", "--readonly", "--reportformat=json", "-o", fields)
    if unfiltered:
        output = lvm((), "pvs", *options, "--devicesfile", "", overrides=_NO_FILTERS)
    else:
        output = lvm((), "pvs", *options)
    return [
        Sighting(row["pv_uuid"], row["pv_name"], row["vg_systemid"], "x" in row["pv_attr"])
        for row in json.loads(output)["report"][0]["pv"]
        if row["vg_name"] == group and row["pv_name"].startswith("/")
    ]


def is_own(system_id: str) -> bool:
    """Whether LVM may change a group that has this system ID, or none."""
    if not system_id:
        return True
    now = settings.current()
    return system_id == _system_id(now) or system_id in now.extra_system_ids


def own_system_id() -> str:
    """Empty if LVM has none here."""
    return _system_id(settings.current())


@functools.lru_cache(maxsize=1)
def _system_id(_: settings.Settings) -> str:
    return lvm((), "systemid", overrides='report{output_format="basic"}').partition(":")[2].strip()
