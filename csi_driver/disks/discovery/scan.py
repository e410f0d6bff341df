"""Gathering what `plan` needs. Nothing here changes anything."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from csi_driver.disks.discovery import lost_group
from csi_driver.disks.discovery.matcher import Matcher
from csi_driver.disks.discovery.plan import Answers, Obstacle, Selection, Survey, plan
from csi_driver.errors import HeadroomError, WrongState
from csi_driver.host import blocks, devices
from csi_driver.lvm import VolumeGroup, advice, device_name, hidden, settings
from csi_driver.node import Group, import_orders
from csi_driver.node.ownership import NotOurs
from csi_driver.node.record import Known, in_container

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
        survey = _meeting(survey, Obstacle(str(error), advice.for_lost_group(group.name)))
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
            if not survey.obstacles and lost_group.is_to_be_made_anew(group, survey.matches):
                known = survey.known.without_group(lost_group.loss_of(group).uuids)
                survey = replace(survey, known=known, renews=True)
            traces = traces_of(group.name, survey.known)
            survey = _meeting(replace(survey, matches=matcher.matches()), *traces)
        survey = _meeting(survey, *_on_the_host(group, making=inventory is None, recording=not replacing))
        first = plan(survey)
        if first.obstacle or not first.fit:
            return first
        return plan(replace(survey, answers=_ask_lvm(survey)))
    except NotOurs as error:
        return replace(plan(survey), obstacle=Obstacle(str(error), advice.FOR_SHARED_DISKS))
    except (HeadroomError, OSError) as error:
        trouble = Obstacle(str(error), "See what `pvs` says, and the kernel's log.")
        return replace(plan(survey), obstacle=trouble)


def _meeting(survey: Survey, *obstacles: Obstacle) -> Survey:
    return replace(survey, obstacles=(*survey.obstacles, *obstacles))


def _sector_sizes(vg: VolumeGroup) -> frozenset[int]:
    return frozenset(blocks.sector_bytes(Path(disk.path)) for disk in vg.disks.values() if disk.is_here)


def traces_of(name: str, known: Known) -> Iterator[Obstacle]:
    """Signs that an absent group exists. They tell of one that was here before the driver kept a record."""
    directory = settings.current().backup_directory
    if directory and (directory / name).exists() and lost_group.backup_uuid(name) not in known.forgotten:
        message = f"LVM has a backup of it, {directory / name}, so it is not made anew on other disks"
        yield Obstacle(message, advice.for_lost_group(name))
    if volumes := devices.active_volumes(device_name(name, "")):
        message = f"its volume {volumes[0]} is still active, so it is not made anew"
        yield Obstacle(message, advice.for_lost_group(name))


def _on_the_host(group: Group, making: bool, recording: bool) -> Iterator[Obstacle]:
    now = settings.current()
    if recording and (cause := group.record.why_not_kept()):
        yield Obstacle(cause, FOR_THE_RECORD)
    if recording and import_orders.read(group.name):
        yield Obstacle("an import is under way", "Repeat `headroom import` to follow it.")
    if making and now.system_id_source == "uname" and in_container():
        yield Obstacle(
            "it would get this container's name as its system ID",
            advice.FOR_SYSTEM_ID,
        )


def _ask_lvm(survey: Survey) -> Answers:
    now = settings.current()
    numbered = ((devices.number_of(each.path), each) for each in hidden.accepted())
    return Answers(
        accepted={number: each for number, each in numbered if number is not None},
        lists_devices=now.lists_devices,
        sightings=() if survey.vg else tuple(hidden.disks_seen(survey.name, unfiltered=True)),
    )
