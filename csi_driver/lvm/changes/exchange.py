"""Exchanging extents between two volumes in one commit, with no copy.

No command of LVM's does that. So the metadata is changed as text, and `vgcfgrestore` checks and commits it.
LVM's own lock on the group is held from the read to the commit, so that no other command's change is lost.
"""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from csi_driver.capacity import Run
from csi_driver.errors import Unavailable, WrongState
from csi_driver.host import blocks, segments
from csi_driver.host.segments import Area, Segment
from csi_driver.lvm.cache import ondisk
from csi_driver.lvm.changes.run import change_holding
from csi_driver.lvm.model import Scope, VolumeGroup

_DISK = re.compile(r'^(pv\d+) \{\nid = "([\w-]+)"', re.MULTILINE)
_AREA = re.compile(r'"(pv\d+)", (\d+)')
_SEGMENT = re.compile(
    r'\n+segment\d+ \{\nstart_extent = \d+\nextent_count = (\d+)\n\ntype = "striped"\nstripe_count = \d+\n'
    r'(?:stripe_size = (\d+)\n)?\nstripes = \[\n((?:"pv\d+", \d+,?\n)+)\]\n\}'
)
# A whole volume that is linear or striped: its name, its other fields, and its segments.
_VOLUME = re.compile(
    rf"^(\S+) \{{\n((?:\w+ = .*\n)+)segment_count = \d+((?:{_SEGMENT.pattern})+)(?=\n\}})", re.MULTILINE
)


def exchange(vg: VolumeGroup, lock: int, source: Run, target: Run, placeholder: str) -> None:
    """The volume that has `source` gets `target`, and the placeholder the reverse. No device is reloaded."""
    commit(vg, lock, lambda text: exchanged(text, source, target, placeholder))


def commit(vg: VolumeGroup, lock: int, edit: Callable[[str], str]) -> None:
    try:
        commits = ondisk.Labels(on_new_device=lambda: None).commits(vg.disks.values())
        text = ondisk.text_of(commits[0]).rstrip(b"\0").decode("latin-1")
    except ondisk.Unreadable:
        raise Unavailable(f"the disks of group {vg.name} do not all show the same metadata") from None
    restore(vg.name, edit(text), lock, vg.scope, [each.path for each in commits])


def restore(name: str, text: str, lock: int, scope: Scope, paths: Iterable[str]) -> None:
    with os.fdopen(os.memfd_create("metadata"), "wb") as file:
        file.write(text.encode("latin-1"))
        file.flush()
        flags = ("--yes", "--force", "--nolocking", f"--file=/proc/{os.getpid()}/fd/{file.fileno()}")
        change_holding(lock, scope, "vgcfgrestore", *flags, name)
    # Writes are about to rely on it, so it must outlive a power cut.
    for path in paths:
        blocks.flush(Path(path))


def area_in(text: str, run: Run) -> Area:
    """The text has names of its own for the disks, such as `pv0`."""
    return Area(next((name for name, uuid in _DISK.findall(text) if uuid == run.disk), ""), run.start)


def exchanged(text: str, source: Run, target: Run, placeholder: str) -> str:
    old, new = area_in(text, source), area_in(text, target)
    changed = []

    def change(volume: re.Match[str]) -> str:
        name, fields, listed = volume.group(1, 2, 3)
        before, after = (new, old) if name == placeholder else (old, new)
        mapping = _segments(listed) if f'"{before.device}"' in listed else []
        if segments.overlap(mapping, before, source.length) < source.length:
            return volume[0]
        changed.append(name)
        return f"{name} {{\n{fields}{_text(segments.redirected(mapping, before, after, source.length))}"

    text = _VOLUME.sub(change, text)
    if len(changed) != 2 or placeholder not in changed:
        raise WrongState("LVM's metadata does not show those extents as a plain part of one volume")
    return text


def _segments(listed: str) -> list[Segment]:
    found = []
    for extents, stripe_sectors, stripes in _SEGMENT.findall(listed):
        areas = tuple(Area(disk, int(start)) for disk, start in _AREA.findall(stripes))
        found.append(Segment(int(extents) // len(areas), areas, int(stripe_sectors or 0)))
    return found


def _text(mapping: list[Segment]) -> str:
    text, start = f"segment_count = {len(mapping)}", 0
    for number, (length, areas, stripe_sectors) in enumerate(mapping, 1):
        size = f"stripe_size = {stripe_sectors}\n" if stripe_sectors else ""
        stripes = ",\n".join(f'"{area.device}", {area.start}' for area in areas)
        text += (
            f"\n\nsegment{number} {{\nstart_extent = {start}\nextent_count = {length * len(areas)}\n\n"
            f'type = "striped"\nstripe_count = {len(areas)}\n{size}\nstripes = [\n{stripes}\n]\n}}'
        )
        start += length * len(areas)
    return text
