"""`headroom capacity`."""

from pathlib import Path

from csi_driver.cli import show
from csi_driver.diagnostics import disks, overview

BAR_WIDTH = 20


def run(config: Path | None, endpoint: str | None, as_json: bool) -> None:
    if endpoint is None:
        node = show.open_node(config)
        disks.learn_why_absent(node)
        rows = overview.class_rows(node)
    else:
        from csi_driver.rpc import client

        rows = client.class_rows(endpoint)
    if as_json:
        show.print_json(rows)
        return
    headings = ("TOTAL", "AVAILABLE", "VOLUMES")
    table = show.table("CLASS", *headings, "TAKEN", right=headings)
    for row in rows:
        parts = [(row.total - row.available, "█", "blue"), (row.available, "░", "green")]
        figures = show.size(row.total), show.size(row.available), str(row.volumes)
        table.add_row(row.class_name, *figures, show.bar(parts, row.total, BAR_WIDTH))
    console = show.console()
    console.print(table)
    for row in rows:
        if row.note:
            console.print(show.text(f"{row.class_name}: {row.note}", "yellow"))
