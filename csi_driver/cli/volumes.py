"""`headroom volumes`."""

from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from rich.table import Table
from rich.text import Text

from csi_driver.cli import persistent_volumes, show
from csi_driver.diagnostics import overview
from csi_driver.diagnostics.overview import DiskRow, VolumeRow
from csi_driver.volumes import volume_names

_Columns = dict[str, Callable[[VolumeRow], str]]
_OF_VOLUMES: _Columns = {"CLAIM": lambda row: f"{row.namespace or ''}/{row.claim}" if row.claim else "-"}
_OF_SNAPSHOTS: _Columns = {
    "NAME": lambda row: row.name,
    "SOURCE": lambda row: volume_names.titled(row.source or "-", row.source_claim),
    "AGE": lambda row: describe_age(row.taken) if row.taken else "-",
}
_AGES = (("d", 86400), ("h", 3600), ("m", 60))


def run(config: Path | None, pvs: BinaryIO | None, as_json: bool) -> None:
    node = show.open_node(config)
    handles = persistent_volumes.handles_in(pvs) if pvs else None
    rows = overview.volume_rows(node)
    for row in rows:
        if handles is not None and (row.kind, row.state) == ("volume", "ready"):
            row.orphan = row.id not in handles
    if as_json:
        show.print_json(rows)
        return
    show.console().print(_table("ID", _OF_VOLUMES, [row for row in rows if row.kind == "volume"]))
    if snapshots := [row for row in rows if row.kind != "volume"]:
        show.console().print("", _table("SNAPSHOT", _OF_SNAPSHOTS, snapshots), sep="\n")


def _table(first: str, own: _Columns, rows: list[VolumeRow]) -> Table:
    columns: _Columns = {first: lambda row: row.id, **own}
    columns |= {"CLASS": lambda row: row.class_name, "SIZE": lambda row: show.size(row.size)}
    if any(row.used is not None for row in rows):
        columns["USED"] = lambda row: "-" if row.used is None else show.size(row.used)
    columns["DISKS"] = lambda row: ", ".join(map(describe_disk, row.disks))
    table = show.table(*columns, "HEALTH", right=["AGE", "SIZE", "USED"])
    for row in rows:
        table.add_row(*(show.text(cell(row)) for cell in columns.values()), describe_health(row))
    return table


def describe_age(since: datetime) -> str:
    """In the largest unit of which there are two."""
    seconds = max(0, int((datetime.now(UTC) - since).total_seconds()))
    return next((f"{seconds // each}{unit}" for unit, each in _AGES if seconds >= 2 * each), f"{seconds}s")


def describe_disk(disk: DiskRow) -> str:
    notes = [f"was {disk.last_path}"] if disk.last_path else disk.serials
    return disk.path + (f" ({' '.join(notes)})" if notes else "")


def describe_health(row: VolumeRow) -> Text:
    words = [row.health] if row.abnormal or not row.progress else []
    if row.progress:
        words.append(f"{row.progress.of} {row.progress.percent:.0f}% done")
    if row.state == "building":
        words = ["being created"]
    if row.orphan:
        words.append("ORPHAN")
    return show.text(", ".join(words), "red" if row.abnormal else "yellow" if row.orphan else "")
