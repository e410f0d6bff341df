"""Labelling blank disks, and making or extending a group with them.

Each step is on record before it is taken, so whatever a crash leaves is recognised by the next plan.
"""

import logging
from contextlib import ExitStack

from csi_driver.errors import Busy, HeadroomError, ProgramFailed
from csi_driver.host import blocks, contents, devices, locks
from csi_driver.lvm import groups, labels
from csi_driver.volumes.disks import blank
from csi_driver.volumes.disks.blank import Match
from csi_driver.volumes.disks.matching import Matcher
from csi_driver.volumes.disks.plan import Intake, Plan
from csi_driver.volumes.disks.surveying import plan_for
from csi_driver.volumes.state.group import Group

log = logging.getLogger(__name__)


def take(group: Group, matcher: Matcher, due: tuple[Intake, ...]) -> list[HeadroomError]:
    """Returns what kept single disks from being labelled. That does not hold the others up."""
    lock = locks.try_lock(f"disks.{group.name}")
    if lock is None:
        raise Busy("another Headroom process is giving it disks")
    failures: list[HeadroomError] = []
    with lock, ExitStack() as pins:
        for intake in due:
            try:
                pins.enter_context(contents.pinned(intake.match.device))
                if not intake.match.label:
                    # On record first, so that nothing slow follows the last check.
                    group.record.add_label(uuid := labels.new_uuid())
                    label(intake, uuid)
            except (ProgramFailed, OSError) as error:
                failures.append(HeadroomError(f"cannot label {intake.match.device.path}: {error}"))
            finally:
                matcher.forget(intake.match.device)
        # Planning again shows two paths to one disk that nothing else did: both have the label now.
        _join(group, plan_for(group, matcher), {intake.match.device.inode for intake in due})
    return failures


def label(intake: Intake, uuid: str) -> bool:
    """With the device pinned. False for a disk that has changed in any way since the plan, if only by a write
    of zeros."""
    device = intake.match.device
    found = contents.read(device)
    if devices.Scan().device(device.number, device.path) != device:
        return False
    if blank.refusal(Match(device, contents=found), own_labels=()):
        return False
    groups.label(device.node, uuid, intake.head_bytes)
    blocks.flush(device.node)
    return True


def _join(group: Group, plan: Plan, pinned: set[int]) -> None:
    ready = [match for match, _ in plan.due if match.label and match.device.inode in pinned]
    if not ready:
        return
    nodes, paths = [match.device.node for match in ready], ", ".join(match.device.path for match in ready)
    planned = plan.survey.vg
    with group.lock.held():
        now = group.cache.read(fresh=True)
        if planned is None and now is None:
            group.record.begin({match.label: match.device.path for match in ready})
            groups.create(group.name, nodes)
            log.info("made volume group %s of %s", group.name, paths)
        elif planned and now and now.vg.uuid == planned.uuid and not now.vg.missing_disks:
            groups.extend(group.name, nodes)
            log.info("extended volume group %s with %s", group.name, paths)
        else:
            return
        # The record must not outlive a power cut that the group does not.
        for node in nodes:
            blocks.flush(node)
        group.cache.read(report=True)
    group.passes.wake()
    for name, settings in group.classes.items():
        if settings.disk_tag:
            log.info("class %s uses %s only after `pvchange --addtag %s`", name, paths, settings.disk_tag)
