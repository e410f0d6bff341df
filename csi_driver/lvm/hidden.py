"""Asking LVM which disks and groups the host's settings let it use, and which they keep from it."""

import functools
from typing import NamedTuple

from csi_driver.lvm import settings
from csi_driver.lvm.model import Scope
from csi_driver.lvm.runner import lvm, rows
from csi_driver.lvm.screen import Screen


class SeenDisk(NamedTuple):
    uuid: str
    path: str
    # The group's.
    system_id: str
    exported: bool
    group_uuid: str = ""


class Accepted(NamedTuple):
    """A device that LVM may use. All but the path are empty or zero unless it has a label."""

    path: str
    uuid: str = ""
    # Whether the label says that it is in a group, whose name may not be known.
    in_use: bool = False
    group: str = ""
    area_bytes: int = 0
    first_extent_at: int = 0
    # The rest is the group's.
    exported: bool = False
    resizable: bool = True
    max_disks: int = 0


def accepted() -> list[Accepted]:
    """The devices that pass the filters and the devices file, blank ones too."""
    fields = "pv_name,pv_uuid,pv_in_use,vg_name,pv_mda_size,pe_start,vg_exported,vg_extendable,max_pv"
    shape = ("--units=b", "--nosuffix", "--binary", "-o", fields)
    found = rows((), "pvs", "--all", "--foreign", "--readonly", *shape)
    return [
        Accepted(
            path=row["pv_name"],
            uuid=row["pv_uuid"],
            in_use=row["pv_in_use"] == "1",
            group=row["vg_name"].removeprefix("[unknown]"),
            area_bytes=int(row["pv_mda_size"] or 0),
            first_extent_at=int(row["pe_start"] or 0),
            exported=row["vg_exported"] == "1",
            resizable=row["vg_extendable"] == "1",
            max_disks=int(row["max_pv"] or 0),
        )
        for row in found
    ]


def members(scope: Scope = ()) -> list[dict[str, str]]:
    """A row for each disk that is here, in each group that lists it. Unlike `pvs`, this bears two that do."""
    found = rows(scope, "vgs", "--foreign", "--readonly", "-o", "vg_name,vg_uuid,vg_seqno,pv_uuid,pv_name")
    return [row for row in found if row["pv_name"].startswith("/")]


def disks_seen(group: str, unfiltered: bool = False) -> list[SeenDisk]:
    """The group's disks that LVM finds, whichever host owns it. `unfiltered` sets the devices file and the
    host's filters aside, but not the driver's own screen."""
    fields = "pv_uuid,pv_name,vg_name,vg_systemid,pv_attr,vg_uuid"
    options = ("--foreign", "--readonly", "-o", fields)
    if unfiltered:
        ours = Screen.now(settings.current().scans_volumes).patterns()
        filters = f'devices{{filter=[{ours}] global_filter=["a|.*|"] hints="none"}}'
        found = rows((), "pvs", *options, "--devicesfile", "", overrides=filters)
    else:
        found = rows((), "pvs", *options)
    return [
        SeenDisk(row["pv_uuid"], row["pv_name"], row["vg_systemid"], "x" in row["pv_attr"], row["vg_uuid"])
        for row in found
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
