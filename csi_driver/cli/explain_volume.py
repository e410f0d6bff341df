"""`headroom explain VOLUME`, for people."""

from collections.abc import Iterator

from rich.console import RenderableType

from csi_driver.cli import show
from csi_driver.cli.volumes import describe_age, describe_disk, describe_health
from csi_driver.diagnostics import health, overview
from csi_driver.diagnostics.overview import VolumeRow
from csi_driver.metadata.volume_tags import BLANK, FORMATTING, RAW
from csi_driver.node import Inventory, Node, Volume
from csi_driver.volumes import volume_names

_CONTENTS = {BLANK: "nothing yet", FORMATTING: "an unfinished filesystem", RAW: "a raw block device"}


def drawing(node: Node, volume: Volume) -> Iterator[RenderableType]:
    examiner = health.Examiner(node)
    row = overview.volume_row(examiner, Inventory(volume.vg), volume, overview.disk_rows(volume.vg))
    yield show.text(f"{row.kind.capitalize()} {volume_names.title_of(volume)}", "bold")
    yield ""
    table = show.table("", "")
    table.add_row("health", describe_health(row))
    for label, value in (("what to do", examiner.condition_of(volume).advice), *_facts(volume, row)):
        if value:
            table.add_row(label, show.text(value))
    yield table


def _facts(volume: Volume, row: VolumeRow) -> Iterator[tuple[str, str | None]]:
    record = volume.record
    yield "name", record.name
    yield "class", record.class_name
    yield "size", f"{show.size(row.size)} ({row.size:,} bytes)"
    yield "used", None if row.used is None else f"{show.size(row.used)} of its thin pool"
    yield "holds", _CONTENTS.get(record.content, record.content)
    yield "encrypted", "yes" if row.encrypted else "no"
    if row.taken:
        yield "taken", f"{row.taken:%Y-%m-%d %H:%M:%S} UTC, {describe_age(row.taken)} ago"
    else:
        yield "ceilings", ", ".join(_ceilings(volume)) or "none"
    yield "source", row.source and volume_names.titled(row.source, row.source_claim)
    yield "hints", record.hints
    yield "logical volume", volume.lv.full_name
    yield "layout", f"thin, in pool {volume.lv.pool}" if volume.lv.is_thin else record.layout
    disks = {disk.uuid: describe_disk(disk) for disk in row.disks}
    if len(legs := volume.lv.legs) > 1:
        for number, leg in enumerate(legs, start=1):
            yield f"leg {number}", ", ".join(sorted({disks[run.disk] for run in leg})) or "no disk"
    else:
        yield "disks", ", ".join(disks.values())


def _ceilings(volume: Volume) -> Iterator[str]:
    """By the names of the parameters that set them."""
    record = volume.record
    for name, count in (("readIOPS", record.read_iops), ("writeIOPS", record.write_iops)):
        if count:
            yield f"{name} {count}"
    for name, count in (("readBPS", record.read_bps), ("writeBPS", record.write_bps)):
        if count:
            yield f"{name} {show.size(count)}"
