"""A detour: a device that is put under a part of another, so that the part can be copied while it is in use.

It begins as a plain mapping of the source. It then becomes a mirror of the source and the target, ends as a
plain mapping of one of them, and is taken out again. Each change is one table swap in the kernel.

The mirror has `handle_errors`, which LVM does not give a pvmove. With that the kernel acknowledges no write
that one side has missed, but holds it until the next swap. Nor does it read from what has not been copied.
"""

import os
from pathlib import Path

from csi_driver.errors import Busy, WrongState
from csi_driver.host import mapper, segments
from csi_driver.host.segments import Area, Segment

_MAX_REGION_SECTORS = 4096


def key_of(number: int) -> str:
    """A device as a table names it."""
    return f"{os.major(number)}:{os.minor(number)}"


def users_of(names: list[str], area: Area, sectors: int) -> list[str]:
    """Those of these devices that map all of that part of a disk themselves."""
    return [name for name in names if segments.overlap(_segments(name), area, sectors) == sectors]


def insert(name: str, uuid: str, user: str, source: Area, sectors: int) -> None:
    """Lead the user's I/O on the source through a new detour."""
    mapper.create(name, uuid, f"0 {sectors} linear {source.device} {source.start}")
    _redirect(user, source, _start_of(name), sectors)


def start_copy(name: str, target: Area) -> None:
    ((sectors, (source,), _),) = _segments(name)
    region = min(sectors & -sectors, _MAX_REGION_SECTORS)
    sides = " ".join(f"{side.device} {side.start}" for side in (source, target))
    mapper.swap_table(name, [(sectors, "mirror", f"core 1 {region} 2 {sides} 1 handle_errors")])


def carries(name: str, user: str) -> bool:
    """If so, it has had all of the user's writes: LVM's reloads take it out, and nothing puts it back."""
    return bool(segments.overlap(_segments(user), _start_of(name), 1))


def end_copy(name: str, on_target: bool) -> None:
    """Keep one side. The writes that were held are tried again on it."""
    for sectors, kind, parameters in mapper.table(name):
        if kind == "mirror":
            sides = parameters.split()[-6:-2]
            mapper.swap_table(name, [(sectors, "linear", " ".join(sides[2:] if on_target else sides[:2]))])


def remove(name: str) -> None:
    """Once its copy has ended: point its user straight at the side that was kept."""
    detour = mapper.by_name(name)
    if detour is None:
        return
    for holder in Path(f"/sys/dev/block/{key_of(detour.number)}/holders").glob("*/dm/name"):
        ((sectors, (kept,), _),) = _segments(name)
        _redirect(holder.read_text().strip(), _start_of(name), kept, sectors)
    mapper.remove(name)


def _start_of(name: str) -> Area:
    if (number := mapper.number_of(name)) is None:
        raise WrongState(f"the device {name} has been removed")
    return Area(key_of(number), 0)


def _redirect(user: str, old: Area, new: Area, sectors: int) -> None:
    if mapper.is_suspended(user):
        raise Busy(f"{user} is suspended")
    if not (mapping := _segments(user)):
        raise WrongState(f"{user} is neither linear nor striped")
    mapper.swap_table(user, list(map(_target, segments.redirected(mapping, old, new, sectors))))


def _segments(name: str) -> list[Segment]:
    """Empty unless the device is only linear or striped."""
    found = []
    for sectors, kind, parameters in mapper.table(name):
        words = parameters.split()
        if kind not in ("linear", "striped"):
            return []
        stripe_sectors, words = (int(words[1]), words[2:]) if kind == "striped" else (0, words)
        areas = tuple(Area(device, int(start)) for device, start in zip(words[::2], words[1::2], strict=True))
        found.append(Segment(sectors // len(areas), areas, stripe_sectors))
    return found


def _target(segment: Segment) -> mapper.Target:
    areas = " ".join(f"{area.device} {area.start}" for area in segment.areas)
    if not segment.stripe_sectors:
        return segment.length, "linear", areas
    count = len(segment.areas)
    return segment.length * count, "striped", f"{count} {segment.stripe_sectors} {areas}"
