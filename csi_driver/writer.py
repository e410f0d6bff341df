"""The only code that writes a volume's tags or removes it. It checks each change against the table of states,
and against the volume as it is now."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypedDict, Unpack

import msgspec

from csi_driver.config import Wipe
from csi_driver.errors import Busy, WrongState
from csi_driver.lvm.changes import activation, commands
from csi_driver.lvm.model import LogicalVolume, VolumeGroup
from csi_driver.metadata import states, volume_tags
from csi_driver.metadata.states import Event
from csi_driver.metadata.volume_tags import Record
from csi_driver.node.group import Group
from csi_driver.node.inventory import Volume


class Changes(TypedDict, total=False):
    """The fields of a record that may change after it was made. Its state changes only by an event."""

    content: str
    filled_bytes: int
    needs_new_uuid: bool
    needs_mode: bool
    taken_ns: int
    requested_bytes: int
    copied_bytes: int
    flushed_bytes: int
    has_gaps: bool
    wiped_bytes: int
    failure: str
    has_copies: bool
    wipe: Wipe


class Stale(Busy):
    """The volume's tags have changed since the caller read them."""


def first_tags(record: Record, event: Event) -> frozenset[str]:
    """For the command that makes a logical volume ours."""
    return msgspec.structs.replace(record, state=states.after(event, record.kind, None)).tags()


def update(group: Group, volume: Volume, event: Event | None = None, **changes: Unpack[Changes]) -> Volume:
    """Apply the event and the changes, all in one commit."""
    old = volume.record
    state = states.after(event, old.kind, old.state) if event else old.state
    new = msgspec.structs.replace(old, state=state, **changes)
    if new != old:
        with _committing(group, volume):
            # `lvcreate` cannot turn autoactivation off for a RAID or thin volume.
            not_at_boot = old.state is states.State.BUILDING and volume.vg.is_on_raid(volume.lv)
            commands.retag(volume.lv, old.tags(), new.tags(), not_at_boot)
    return Volume(new, volume.lv, volume.vg)


def remove(group: Group, volume: Volume) -> None:
    """Free the volume's extents as they are."""
    states.after(Event.REMOVE, volume.record.kind, volume.record.state)
    with _committing(group, volume) as current:
        if not is_removable(current):
            raise WrongState("its tags list other extents that are yet to be wiped")
        if volume.record.zeroes_for:
            commands.remove_without_discards(volume.lv)
        else:
            activation.remove(volume.vg, volume.lv)


def remove_partial(vg: VolumeGroup, lv: LogicalVolume, has_dependents: bool) -> None:
    """With the group locked: remove what an order gives up, whoever's it is and whatever its state."""
    if has_dependents or lv.is_thin_pool:
        commands.remove_with_dependents(lv)
    else:
        activation.remove(vg, lv)


def is_removable(volume: Volume) -> bool:
    """False while its tags list other extents that are yet to be wiped."""
    return not volume_tags.read_unwiped(volume.lv.tags)


@contextmanager
def _committing(group: Group, volume: Volume) -> Iterator[Volume]:
    with group.lock.held():
        current = group.cache.reread(volume.id)
        if current.record != volume.record:
            raise Stale(f"{volume.id} was changed meanwhile")
        yield current
        # A read puts the commit on record as one that the missing disks lack, before any caller learns of it.
        if current.vg.missing_disks:
            group.cache.read()
