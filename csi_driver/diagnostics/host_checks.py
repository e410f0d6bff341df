"""What `check` says of the host: its udev, its metadata backups, and settings that hide a group's disks."""

import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from csi_driver.errors import HeadroomError
from csi_driver.health.conditions import Level
from csi_driver.host import udev
from csi_driver.lvm import VolumeGroup, hidden, namesakes, settings, unwritable
from csi_driver.lvm.advice import FOR_SYSTEM_ID
from csi_driver.lvm.hidden import SeenDisk

# The sources of a system ID that differ in a container.
_OF_THE_HOST = ("uname", "machineid", "appmachineid", "file")


class Finding(msgspec.Struct):
    """Its JSON is public."""

    level: Level
    subject: str
    message: str
    # None only for what is ok.
    advice: str | None = None
    # As NAMESPACE/NAME, if the subject is a volume that was made for a claim.
    claim: str | None = None


def of_node() -> Iterator[Finding]:
    now = settings.current()
    if now.under_udev:
        yield _udev_rule()
    if now.raid_fault_policy == "allocate":
        message = (
            'lvm.conf has activation/raid_fault_policy="allocate", so the host\'s dmeventd rebuilds a failed '
            "leg on any disk of the group, even another class's"
        )
        advice = 'Set it to "warn". For repairs without an operator, use `repairAfter`.'
        yield Finding("warning", "LVM", message, advice)


def of_unwritable(vg: VolumeGroup) -> Iterator[Finding]:
    for mark in unwritable.marks(vg.name):
        if mark.uuid not in vg.disks:
            continue
        message = f"{mark.path} can be read, but refuses writes"
        advice = "Copy the data of its volumes elsewhere: no disk of the group takes a change."
        if mark.hidden:
            message += ", so it counts as missing"
            advice = (
                f"Run `headroom replace {mark.path} NEW`. A volume that has no other copy can still be read "
                "on the host, after `lvchange --activate y --activationmode partial GROUP/VOLUME`."
            )
        yield Finding("error", f"group {vg.name}", message, advice)


def of_namesakes(name: str) -> Iterator[Finding]:
    for other in namesakes.others(name):
        message = f"the driver ignores another group of this name, {other}, but the host's LVM cannot"
        advice = "To serve its volumes too, run `headroom import` on its disks. Otherwise take them out."
        yield Finding("warning", f"group {name}", message, advice)


def _udev_rule() -> Finding:
    if not udev.devices_without_rule():
        return Finding("ok", "udev", "Headroom's rule keeps it from reading tenants' data")
    message = "Headroom's rule is not in effect, so the host reads what tenants write into their volumes"
    advice = (
        "Restart the driver's pod. Without the chart, run `headroom udev-rule --install /etc/udev/rules.d`."
    )
    return Finding("warning", "udev", message, advice)


def of_backup(vg: VolumeGroup) -> Iterator[Finding]:
    directory, subject = settings.current().backup_directory, f"group {vg.name}"
    if directory is None:
        yield Finding("ok", subject, "its metadata has no backup, as lvm.conf has backup/backup=0")
    elif _holds_current(directory / vg.name, vg):
        yield Finding("ok", subject, f"its metadata has a current backup in {directory}")
    elif not vg.missing_disks:
        advice = (
            f"Run `vgcfgbackup {vg.name}`. If the directory is read-only, set backup/backup_dir in lvm.conf."
        )
        yield Finding("warning", subject, f"its metadata has no current backup in {directory}", advice)


def _holds_current(backup: Path, vg: VolumeGroup) -> bool:
    try:
        text = backup.read_text(errors="replace")
    except OSError:
        return False
    match = re.search(r'^\s*id = "(.*)"\s*seqno = (\d+)', text, re.MULTILINE)
    return match is not None and match[1] == vg.uuid and int(match[2]) >= vg.sequence


def of_hidden(name: str) -> list[tuple[str, str]]:
    """Each setting that keeps the group, or a disk of it, from the driver: a message and advice."""
    try:
        seen, present = hidden.disks_seen(name), hidden.disks_seen(name, unfiltered=True)
        causes = list(_ownership(name, present[0])) if present else []
    except HeadroomError:  # The caller reports the group's trouble as it is.
        return []
    found = {disk.uuid for disk in seen}
    return causes + [_why_hidden(disk) for disk in present if disk.uuid not in found]


def _ownership(name: str, disk: SeenDisk) -> Iterator[tuple[str, str]]:
    if disk.exported:
        yield "it is exported", "To serve it on this node, run `headroom import` on its disks."
    elif not hidden.is_own(disk.system_id):
        own = hidden.own_system_id() or "none"
        yield (
            f"it has the system ID {disk.system_id}, and the driver's LVM has {own}",
            "If it was another host's, run `headroom import` on its disks."
            + (f" Otherwise: {FOR_SYSTEM_ID}" if settings.current().system_id_source in _OF_THE_HOST else ""),
        )


def _why_hidden(disk: SeenDisk) -> tuple[str, str]:
    now = settings.current()
    file = now.devices_file
    if not now.uses_devices_file or not file.is_file():
        return (
            f"a filter in lvm.conf hides its disk {disk.path}",
            "Accept the disk in devices/filter and devices/global_filter.",
        )
    pvid = disk.uuid.replace("-", "")
    entry = re.search(rf"^IDTYPE=(\S+) .*\bPVID={re.escape(pvid)}", file.read_text(errors="replace"), re.M)
    if entry is None:
        return (
            f"{file} does not list its disk {disk.path}",
            f"Run `lvmdevices --adddev {disk.path}` on the host.",
        )
    return (
        f"{file} lists its disk {disk.path} by an ID of type {entry[1]}, which LVM here cannot match",
        "The ID has changed, or a newer LVM wrote it. Run `lvmdevices --update` on the host. If that is not "
        f"enough, run `lvmdevices --adddev {disk.path} --deviceidtype devname` there.",
    )
