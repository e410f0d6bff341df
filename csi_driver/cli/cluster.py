"""`headroom cluster`."""

import asyncio
import logging
from pathlib import Path

from csi_driver.cli import show
from csi_driver.errors import NotFound
from csi_driver.kubernetes import api, overview, report

# For each claim. The JSON has all.
MAX_REFUSALS = 5
_FIGURES = ("TOTAL", "GRANTED", "AVAILABLE", "RESERVED", "VOLUMES")


def run(namespace: str, kubeconfig: Path | None, context: str | None, as_json: bool) -> None:
    report.check_namespace("--namespace", namespace)
    # What the watches would log, this prints.
    logging.disable()
    found = asyncio.run(overview.read(api.of_kubeconfig(kubeconfig, context), namespace))
    if not found.classes:
        raise NotFound(
            f"no driver has reported in the namespace {namespace}. "
            "Name the chart's namespace with --namespace, and see that its pods run"
        )
    if as_json:
        show.print_json(found)
        return
    console = show.console()
    table = show.table("NODE", "CLASS", *_FIGURES, right=_FIGURES)
    for row in found.classes:
        sizes = map(show.size, (row.total, row.granted, row.available, row.reserved))
        table.add_row(show.text(row.node), show.text(row.class_name), *sizes, str(row.volumes))
    console.print(table)
    for row in found.classes:
        if row.note:
            console.print(show.text(f"{row.node}, {row.class_name}: {row.note}", "yellow"))
    for claim in found.pending:
        console.print()
        heading = f"{claim.namespace}/{claim.name} ({show.size(claim.size)} of {claim.storage_class})"
        console.print(show.text(f"{heading} is Pending: {claim.reason}", "" if claim.fits else "yellow"))
        lines = [] if claim.fits else [f"{node}: {reason}" for node, reason in claim.refusals.items()]
        if len(lines) > MAX_REFUSALS:
            lines[MAX_REFUSALS:] = [f"and {len(lines) - MAX_REFUSALS} more nodes, which --json lists"]
        for line in lines:
            console.print(show.text(f"  {line}"))
    for each in found.unreadable:
        name = "/".join(filter(None, (each.namespace, each.name)))
        console.print(show.text(f"Cannot read {name}, one of the {each.kind}: {each.reason}", "red"))
