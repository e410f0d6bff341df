"""One pass of the kernel over all legs of an array."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

from csi_driver.capacity import per_disk
from csi_driver.disks import sync_rates
from csi_driver.disks.scrub_pauses import Pauses
from csi_driver.engine import Context, Writer
from csi_driver.host import mapper, targets
from csi_driver.lvm import Part, VolumeGroup, device_name, redundancy
from csi_driver.metadata import group_tags, scrub_tags
from csi_driver.node import Group, Inventory, Pending
from csi_driver.node.pace import Urgency

LOOK_SECONDS = 0.5
# A pass that ends with more than so many looks' worth to go, at its best recent speed, was cut off.
_LOOKS_OF_SLACK = 8
_RECENT_LOOKS = 120
# The kernel reports its progress in steps of up to a sixteenth.
_LAG_PERCENT = 7
_SLACK_SECTORS = 1 << 16


class CutOff(Pending):
    """The pass has no result, and starts again later."""


@contextmanager
def passes(context: Context, name: str, urgency: Urgency) -> Iterator[Callable[[str, str], int]]:
    """Gives a function that makes a pass over a part of this volume. Its rate stands still meanwhile."""
    try:
        yield partial(_pass, context, name, urgency)
    finally:
        context.group.rate_limit.scrubbing = ""


def _pass(context: Context, name: str, urgency: Urgency, part: str, action: str) -> int:
    """The sectors that differed. The kernel does not tell a pass that ended from one that was cut off, as it
    is when the array is suspended. So a pass counts only if no cause for that was seen, if it was near its
    end at the last look, and if each leg was read in full."""
    group = context.group
    with group.lock.held():
        unread = _start(context.writer, group, name, part, action)
        inventory = group.cache.require()
    vg, shape = inventory.vg, _shape(inventory, name, part)
    (before,) = (each for each in vg.volumes[name].parts if each.name == part)

    def require_same_shape() -> None:
        now = group.cache.require() if group.lock.is_mine else group.cache.last
        if now and _shape(now, name, part) != shape:
            raise CutOff

    # A pool's metadata is small, and could not be made to start from its beginning again.
    urgency = urgency if sync_rates.has_rate(vg.volumes[name], before) else Urgency.NOW
    pauses = Pauses(context, vg, name, part, urgency, require_same_shape)
    percents: list[float] = []
    while (array := targets.raid(device_name(group.name, part))) and array.action == action:
        percents = [*percents[-_RECENT_LOOKS:], array.sync_percent]
        if pauses.is_due(array, LOOK_SECONDS):
            pauses.pause()
            # What tenants have read meanwhile must not count for the rest.
            if (resumed := targets.raid(device_name(group.name, part))) and resumed.action == action:
                rest = _counts_at_the_end(vg, before, resumed)
                unread = {leg: max(count, rest.get(leg, 0)) for leg, count in unread.items()}
        require_same_shape()
    with group.lock.held():
        changed = _shape(group.cache.require(), name, part) != shape
    fastest = max((later - earlier for earlier, later in pairwise(percents)), default=100)
    early = bool(percents) and 100 - percents[-1] > max(_LOOKS_OF_SLACK * fastest, 2 * _LAG_PERCENT)
    short = any((mapper.sectors_read(leg) or 0) < count for leg, count in unread.items())
    if not array or set(array.legs) != {"A"} or changed or early or short:
        raise CutOff
    pauses.note_end()
    return array.mismatches + pauses.mismatches


def _leg_sectors(vg: VolumeGroup, part: Part) -> int:
    return per_disk(part.legs[0][1:]).total() * vg.extent_bytes // 512


def _counts_at_the_end(vg: VolumeGroup, part: Part, array: targets.Raid) -> dict[str, int]:
    """By each leg's device, what its count of sectors read must reach."""
    rest = max(0.0, 100 - _LAG_PERCENT - array.sync_percent) / 100 if array.is_busy else 1
    legs = (device_name(vg.name, f"{part.name}_rimage_{number}") for number in range(len(part.legs)))
    counts = {leg: mapper.sectors_read(leg) for leg in legs}
    # What a parity array has in its cache is not read again.
    slack = _SLACK_SECTORS * (array.is_busy + part.has_parity)
    to_read = int(min(_leg_sectors(vg, part), array.sectors) * rest) - slack
    return {leg: count + to_read for leg, count in counts.items() if count is not None}


def _start(writer: Writer, group: Group, name: str, part_name: str, action: str) -> dict[str, int]:
    """A pass that the kernel is still at from before a restart is left to go on. See `_counts_at_the_end`."""
    vg = group.cache.require().vg
    if (lv := vg.volumes.get(name)) is None:
        raise CutOff
    state = redundancy.examine(vg, lv)
    if not state.active and not any(each.missing for each in state.parts):
        writer.activate(vg, lv)
        state = redundancy.examine(vg, lv)
    if any(each.missing or each.dropped for each in state.parts):
        writer.update_scrub(lv, scrub_tags.read(lv.tags)._replace(asked=""))
        raise CutOff
    ((part, array),) = ((each.part, each.array) for each in state.parts if each.part.name == part_name)
    if array is None or array.syncing:
        raise CutOff
    group.rate_limit.scrubbing = part_name
    if array.is_busy and array.action != action:
        raise CutOff
    if array.is_busy:
        return _counts_at_the_end(vg, part, array)
    if sync_rates.has_rate(lv, part):
        # The array is set up anew. Otherwise the kernel would begin where it was last stopped, and after
        # some growths it would end at the old size.
        rate = sync_rates.scrub_rate(group.rate_limit)
        if (rate or group_tags.of(vg).paced) and rate != part.sync_rate:
            writer.set_sync_rate(lv, part, rate)
        else:
            writer.reload_array(lv, part.name)
        array = targets.raid(device_name(vg.name, part.name)) or array
    counts = _counts_at_the_end(vg, part, array)
    writer.start_scrub(lv, part, action)
    return counts


def _shape(inventory: Inventory, name: str, part: str) -> object:
    """What LVM reloads an array for."""
    lv = inventory.vg.volumes.get(name)
    snapshots = {each.name for each in inventory.vg.volumes.values() if each.origin == name}
    return lv and ([each for each in lv.parts if each.name == part], snapshots)
