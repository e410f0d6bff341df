"""Labelling blank disks, and making or extending a group with them.

Each step is on record before it is taken, so whatever a crash leaves is recognised by the next plan.
"""

import logging
from contextlib import ExitStack
from dataclasses import replace

from csi_driver.disks.discovery import blank, lost_group, members
from csi_driver.disks.discovery.matcher import Matcher
from csi_driver.disks.discovery.plan import NewDisk, Selection
from csi_driver.disks.discovery.scan import plan_for
from csi_driver.engine import Writer
from csi_driver.errors import Busy, HeadroomError, ProgramFailed
from csi_driver.host import contents, devices, locks
from csi_driver.node import Group

log = logging.getLogger(__name__)


def take(writer: Writer, group: Group, matcher: Matcher, plan: Selection) -> list[HeadroomError]:
    """Returns what kept single disks from being labelled. That does not hold the others up."""
    lock = locks.try_lock(f"disks.{group.name}")
    if lock is None:
        raise Busy("another Headroom process is giving it disks")
    due, failures = plan.due, list[HeadroomError]()
    with lock, ExitStack() as pins:
        # The old disks may have come since the plan was made.
        if plan.survey.renews and (again := plan_for(group, matcher)).survey.renews and again.due:
            lost_group.give_up(writer, group, lost_group.loss_of(group))
        elif plan.survey.renews:
            return []
        for new_disk in due:
            try:
                pins.enter_context(contents.pinned(new_disk.match.device))
                if not new_disk.match.label:
                    # On record first, so that nothing slow follows the last check.
                    group.record.add_label(uuid := blank.new_uuid())
                    label(writer, new_disk, uuid)
            except (ProgramFailed, OSError) as error:
                failures.append(HeadroomError(f"cannot label {new_disk.match.device.path}: {error}"))
            finally:
                matcher.forget(new_disk.match.device)
        # Planning again shows two paths to one disk that nothing else did: both have the label now.
        _join(writer, group, plan_for(group, matcher), {new_disk.match.device.inode for new_disk in due})
    return failures


def label(writer: Writer, new_disk: NewDisk, uuid: str) -> bool:
    """With the device pinned. False for a disk that has changed in any way since the plan, if only by a write
    of zeros."""
    device = new_disk.match.device
    found = contents.read(device)
    if devices.Scan().device(device.number, device.path) != device:
        return False
    if blank.refusal(replace(new_disk.match, contents=found), own_labels=()):
        return False
    writer.label_disk(device.node, uuid, new_disk.head_bytes)
    return True


def _join(writer: Writer, group: Group, plan: Selection, pinned: set[int]) -> None:
    ready = [match for match, _ in plan.due if match.label and match.device.inode in pinned]
    if not ready:
        return
    nodes, paths = [match.device.node for match in ready], ", ".join(match.device.path for match in ready)
    planned = plan.survey.vg
    with group.lock.held():
        now = group.cache.read(fresh=True)
        if planned is None and now is None:
            group.record.begin({match.label: match.device.path for match in ready})
            writer.add_disks(group.name, nodes, is_new=True)
            log.info("made volume group %s of %s", group.name, paths)
        elif planned and now and now.vg.uuid == planned.uuid and not now.vg.missing_disks:
            writer.add_disks(group.name, nodes)
            log.info("extended volume group %s with %s", group.name, paths)
        else:
            return
        members.give_tags(writer, group)
    group.passes.wake()
