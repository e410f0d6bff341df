"""`headroom cluster`."""

import asyncio
import logging
from pathlib import Path

from csi_driver.cli import show
from csi_driver.errors import NotFound
from csi_driver.kubernetes import api, overview, report

# For each claim. The JSON has all.
MAX_REFUSALS = 5
MAX_BARE_NODES = 10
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
    for node, reason in sorted(found.unreachable.items()):
        console.print(show.text(f"Node {node} cannot be reached: {reason}", "red"))
    if not found.controllers:
        console.print(show.text("No controller runs, so no volume can be made, grown or deleted.", "red"))
    for line in _without_driver(found.nodes_without_driver):
        console.print(show.text(line, "yellow"))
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


def _without_driver(nodes: list[overview.BareNode] | None) -> list[str]:
    if nodes is None:
        return ["This account may not list nodes, so those that have no driver are not shown."]
    if not nodes:
        return []
    lines = [
        f"  {each.name}" + (f", tainted {' '.join(each.taints)}" if each.taints else "") for each in nodes
    ]
    if len(lines) > MAX_BARE_NODES:
        lines[MAX_BARE_NODES:] = [f"  and {len(lines) - MAX_BARE_NODES} more nodes, which --json lists"]
    heading = (
        "These nodes have no driver. If one should, see that the chart selects it and that its pod runs:"
    )
    return [heading, *lines]
