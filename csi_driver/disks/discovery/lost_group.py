"""Giving up a group whose disks will never return, so that it can be made anew."""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from csi_driver.disks.discovery.blank import Match
from csi_driver.engine import Writer
from csi_driver.errors import WrongState
from csi_driver.host import devices, kernel, mapper, state, udev
from csi_driver.host.files import text_of
from csi_driver.lvm import device_name, hidden, settings, usage
from csi_driver.metadata import Kind, Record, State, ids
from csi_driver.metadata.volume_tags import read_record
from csi_driver.node import Group, ownership

log = logging.getLogger(__name__)

_UUID = re.compile(r'^\tid = "(.*)"$', re.MULTILINE)
_TAGS = re.compile(r"^\t\t(\S+) \{\n(?:\t\t\t.*\n)*?\t\t\ttags = (\[.*\])$", re.MULTILINE)


class Loss(NamedTuple):
    # Empty if nothing shows that the group has been here.
    uuids: tuple[str, ...]
    # From LVM's backup.
    records: tuple[Record, ...]
    # The names of further logical volumes, which are still active.
    others: tuple[str, ...]


def backup_uuid(name: str) -> str:
    """That of the group in LVM's backup of this name. Empty if there is none."""
    found = _UUID.search(_backup(name))
    return found[1] if found else ""


def _backup(name: str) -> str:
    directory = settings.current().backup_directory
    return text_of(directory / name) if directory else ""


def is_to_be_made_anew(group: Group, matches: Iterable[Match]) -> bool:
    """For a group that LVM does not find. Disks that go while the node runs have failed, and may return.
    A disk whose label is still here may only have damaged metadata, or another name for the group."""
    known = group.record.read()
    is_left = bool(known.uuid) and any(match.label in known.disks for match in matches)
    return group.settings.ephemeral and known.boot not in ("", kernel.boot_id()) and not is_left


def loss_of(group: Group) -> Loss:
    """The record tells which group is ours. Without one, LVM's backup and the active volumes do."""
    known, prefix = group.record.read_if_sound(), device_name(group.name, "")
    backed_up = backup_uuid(group.name)
    uuids = [*filter(None, [known.uuid]), *known.served]
    if not uuids:
        active = filter(None, map(mapper.by_name, devices.active_volumes(prefix)))
        traces = (backed_up, *(_group_of(device) for device in active))
        present = {each.group_uuid for each in hidden.disks_seen(group.name, unfiltered=True)}
        uuids = [each for each in traces if each and each not in (*known.forgotten, *present)]
    records = tuple(_records(_backup(group.name))) if backed_up in uuids else ()
    names = (udev.OUR_DEVICE.fullmatch(name) for uuid in uuids for name in usage.devices_of(uuid))
    others = {each["volume"] for each in names if each} - {ids.lv_name_of(each.id) for each in records}
    visible = sorted(name for name in others if not name.startswith(Kind.TEMPORARY))
    return Loss(tuple(dict.fromkeys(uuids)), records, tuple(visible))


def _group_of(device: mapper.Mapping) -> str:
    parts = re.match(r"LVM-(\w{6})(\w{4})(\w{4})(\w{4})(\w{4})(\w{4})(\w{6})", device.uuid)
    return "-".join(parts.groups()) if parts else ""


def _records(backup: str) -> Iterator[Record]:
    for name, tags in _TAGS.findall(backup):
        with suppress(WrongState, ValueError):
            record = read_record(name, set(json.loads(tags)))
            if record and not (record.serves or record.deleted or record.state is State.BUILDING):
                yield record


def give_up(writer: Writer, group: Group, loss: Loss) -> None:
    """With the lock on the group's disks. The record decides, and nothing on any disk is changed."""
    for uuid in loss.uuids:
        writer.remove_devices(uuid)
        for kind in ("zeros", "missing"):
            state.forget(f"{kind}/{uuid}.json")
    group.record.give_up(loss.uuids)
    log.warning("gave up volume group %s, with %d volumes and snapshots", group.name, len(loss.records))
    ownership.wake_driver(group.name)
