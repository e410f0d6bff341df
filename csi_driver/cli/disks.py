"""`headroom disks`."""

from pathlib import Path

from csi_driver.cli import show
from csi_driver.diagnostics import disks

_STYLES = {"ok": "green", "blank": "green", "standby": "green", "missing": "red", "returned": "red"}


def run(config: Path | None, as_json: bool) -> None:
    listing = disks.listing(show.open_node(config))
    if as_json:
        show.print_json(listing)
        return
    table = show.table("GROUP", "PATH", "SERIAL", "SIZE", "USED", "STATE", "VOLUMES", right=("SIZE", "USED"))
    for row in listing.disks:
        table.add_row(
            row.volume_group,
            show.text(row.path + (f" (was {row.last_path})" if row.last_path else "")),
            show.text(" ".join(row.serials) or "-"),
            *("-" if count is None else show.size(count) for count in (row.size, row.used)),
            show.text(
                row.state + (f": {row.reason}" if row.reason else ""), _STYLES.get(row.state, "yellow")
            ),
            show.text(
                ", ".join(f"{id_} ({row.claims[id_]})" if id_ in row.claims else id_ for id_ in row.volumes)
                or "-"
            ),
        )
    console = show.console()
    console.print(table)
    for group in listing.groups:
        notes = [f"no disk matches {pattern}" for pattern in group.unmatched]
        for note in notes + ([f"{group.note}. {group.advice}"] if group.note else []):
            console.print(show.text(f"{group.volume_group}: {note}", "yellow"))
