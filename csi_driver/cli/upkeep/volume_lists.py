"""The volumes that a command on a whole group concerns, as people and programs read them."""

import msgspec
from rich.table import Table

from csi_driver.cli import show
from csi_driver.diagnostics.overview import Row
from csi_driver.metadata import Record


class VolumeEntry(Row):
    # Or the name of its logical volume, if nothing else is known.
    id: str
    name: str | None = None
    namespace: str | None = None
    claim: str | None = None
    class_name: str | None = msgspec.field(name="class", default=None)


def entry_of(record: Record) -> VolumeEntry:
    return VolumeEntry(
        id=record.id,
        name=record.name,
        namespace=record.namespace or None,
        claim=record.claim or None,
        class_name=record.class_name,
    )


def table_of(entries: list[VolumeEntry]) -> Table:
    table = show.table("ID", "CLAIM", "CLASS", "NAME")
    for each in entries:
        claim = f"{each.namespace or ''}/{each.claim}" if each.claim else None
        table.add_row(*(show.text(word or "-") for word in (each.id, claim, each.class_name, each.name)))
    return table
