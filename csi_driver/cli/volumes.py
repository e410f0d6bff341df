"""`headroom volumes`."""

from pathlib import Path
from typing import BinaryIO

from rich.text import Text

from csi_driver.cli import persistent_volumes, show
from csi_driver.diagnostics import overview
from csi_driver.diagnostics.overview import DiskRow, VolumeRow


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
    table = show.table("ID", "CLAIM", "CLASS", "SIZE", "DISKS", "HEALTH", right=["SIZE"])
    for row in rows:
        claim = show.text(f"{row.namespace or ''}/{row.claim}" if row.claim else "-")
        disks = show.text(", ".join(map(_disk, row.disks)))
        table.add_row(row.id, claim, show.text(row.class_name), show.size(row.size), disks, _health(row))
    show.console().print(table)


def _disk(disk: DiskRow) -> str:
    notes = [f"was {disk.last_path}"] if disk.last_path else disk.serials
    return disk.path + (f" ({' '.join(notes)})" if notes else "")


def _health(row: VolumeRow) -> Text:
    words = [row.health] if row.abnormal or not row.progress else []
    if row.progress:
        words.append(f"{row.progress.of} {row.progress.percent:.0f}% done")
    if row.state == "building":
        words = ["being created"]
    if row.orphan:
        words.append("ORPHAN")
    return show.text(", ".join(words), "red" if row.abnormal else "yellow" if row.orphan else "")
