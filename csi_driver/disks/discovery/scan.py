"""Gathering what `plan` needs. Nothing here changes anything."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from csi_driver.disks.discovery.matcher import Matcher
from csi_driver.disks.discovery.plan import IF_GONE, Answers, Obstacle, Selection, Survey, plan
from csi_driver.errors import HeadroomError, WrongState
from csi_driver.host import blocks, devices
from csi_driver.lvm import VolumeGroup, advice, device_name, hidden, settings
from csi_driver.node import Group
from csi_driver.node.record import in_container

FOR_THE_RECORD = (
    "Mount that directory from the host, or set HEADROOM_STATE_DIR to a writable one that outlives a reboot."
)


def plan_for(group: Group, matcher: Matcher, replacing: str = "") -> Selection:
    """For a listed group, or for the candidates for `replacing` the disk of that UUID. LVM scans all disks
    only if one would otherwise be taken."""
    survey = Survey(
        group.name, group.classes, matcher.matches(), replacing=replacing, projection=group.projection
    )
    try:
        survey = replace(survey, known=group.record.read())
    except WrongState as error:
        survey = _meeting(survey, Obstacle(str(error), IF_GONE))
    if any(match.hangs for match in survey.matches):
        last = None if group.cache.is_gone else group.cache.last
        return plan(replace(survey, vg=last.vg if last else None))
    try:
        if inventory := group.cache.read(fresh=True):
            vg = inventory.vg
            survey = replace(survey, vg=vg, matches=matcher.matches(), sector_sizes=_sector_sizes(vg))
        elif stale := group.cache.stale:
            return replace(plan(survey), obstacle=Obstacle(stale.reason, advice.FOR_STALE_METADATA))
        else:
            survey = _meeting(replace(survey, matches=matcher.matches()), *traces_of(group.name))
        survey = _meeting(survey, *_on_the_host(group, making=inventory is None, recording=not replacing))
        first = plan(survey)
        if first.obstacle or not first.fit:
            return first
        return plan(replace(survey, answers=_ask_lvm(survey)))
    except (HeadroomError, OSError) as error:
        trouble = Obstacle(str(error), "See what `pvs` says, and the kernel's log.")
        return replace(plan(survey), obstacle=trouble)


def _meeting(survey: Survey, *obstacles: Obstacle) -> Survey:
    return replace(survey, obstacles=(*survey.obstacles, *obstacles))


def _sector_sizes(vg: VolumeGroup) -> frozenset[int]:
    return frozenset(blocks.sector_bytes(Path(disk.path)) for disk in vg.disks.values() if disk.is_here)


def traces_of(name: str) -> Iterator[Obstacle]:
    """Signs that an absent group exists. They tell of one that was here before the driver kept a record."""
    directory = settings.current().backup_directory
    if directory and (directory / name).exists():
        message = f"LVM has a backup of it, {directory / name}, so it is not made anew on other disks"
        yield Obstacle(message, IF_GONE)
    if volumes := devices.active_volumes(device_name(name, "")):
        yield Obstacle(f"its volume {volumes[0]} is still active, so it is not made anew", IF_GONE)


def _on_the_host(group: Group, making: bool, recording: bool) -> Iterator[Obstacle]:
    now = settings.current()
    if recording and (cause := group.record.why_not_kept()):
        yield Obstacle(cause, FOR_THE_RECORD)
    if now.devices_file.is_file() and not now.uses_devices_file:
        yield Obstacle(
            f"{now.devices_file} may keep disks from the host's LVM, and the driver's LVM does not use it",
            "Write devices/use_devicesfile=1 into lvm.conf, or remove that file if the host does not use it.",
        )
    if making and now.system_id_source == "uname" and in_container():
        yield Obstacle(
            "it would get this container's name as its system ID",
            'Write the host\'s ID out, as "System IDs" in docs/hosts.md says.',
        )


def _ask_lvm(survey: Survey) -> Answers:
    now = settings.current()
    numbered = ((devices.number_of(each.path), each) for each in hidden.accepted())
    return Answers(
        accepted={number: each for number, each in numbered if number is not None},
        devices_file=str(now.devices_file) if now.devices_file.is_file() else "",
        sightings=() if survey.vg else tuple(hidden.disks_seen(survey.name, unfiltered=True)),
    )
